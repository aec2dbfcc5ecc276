name: nomad

source: ???                 # best.ckpt of an LFADS run or ensemble, or of a NoMAD run on an earlier day
source_session: null        # the one session of the source to start from; null averages them
method: auto                # chooses without labels; or renormalisation alone, or paper for the KL alignment
retuning_rounds: 3          # of regression, which set the starting weights
distillation_weight: 0.3    # of the factors' distance from those of the starting weights; not if method=paper
kl_alignment_weight: 0.3    # for each bin of a trial; only if method=paper
aligned: factors            # whose distribution is compared with day 0's; or generator_states
backend: auto               # reference, numba or triton

steps: 60                   # training ends with the epoch that reaches this, unless patience=null
learning_rate: 0.003
warmup_steps: 5
plateau_steps: 15           # the learning rate halves after this many steps without a better score
weight_decay: 0.1           # towards the starting weights
gradient_clip: 200.0
average_steps: 20           # validation and the finished model use a running mean of the weights
