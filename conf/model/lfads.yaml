name: lfads

causal: false               # one forward-only encoder of width ic_encoder_dim + ci_encoder_dim: one step a bin
supervised: false           # behaviour shapes the factors too, and selects the best epoch
behavior_weight: 1.0        # of the behaviour's z-scored squared error, against the likelihood of one entry

factor_dim: 32
ic_encoder_dim: 64
ci_encoder_dim: 64
controller_dim: 48
inferred_input_dim: auto    # 4, or 16 if causal; 0 turns the controller off
ic_dim: 32
generator_dim: 96
read_in_dim: null           # width of a linear read-in; null is none for one session and 64 for several
read_out_hidden_dim: auto   # rectified units that the read-out reads beside the factors; 0 makes it linear.
                            # auto is 96 for one session of up to 512 training trials, with 16 or more factors,
                            # unless causal or supervised; otherwise 0
likelihood: poisson         # negative_binomial, gaussian, gamma, zero_inflated_gamma or auto
backend: auto               # reference, numba or triton
step_bins: auto             # bins in one step of the GRUs; outputs are interpolated to every bin. auto is up to 0.02 s,
                            # if jitter_s is auto and the training counts have no structure that this would blur
context_lag: 1              # steps that the controller's context is lagged by, in both directions; not if causal
memory_s: 0.8               # longest time constant that the GRUs start with

ic_prior_variance: 0.1
input_prior_variance: 0.1   # starting values of the learned AR(1) prior
input_prior_bins: 10.0      # in steps

dropout: auto               # 0.15, or 0.2 if causal
coordinated_dropout: auto   # 0.45, or 0.1 if causal: entries hidden from the encoders; only those are learned from
channel_dropout: auto       # 0.1, or 0.25 if causal: channels hidden for a whole trial, likewise
jitter_s: auto              # std of random shifts of each channel's counts; it falls above 64 training trials.
                            # auto is 0.02, or less if the training data has structure that this would blur
kl_ic_weight: 0.17
kl_input_weight: auto       # 0.35, or 0.1 if causal
l2_generator_weight: 0.0    # on the mean square of the recurrent weights
l2_controller_weight: 0.0
read_out_precision: 15.0    # of a Gaussian prior on the read-out's weights; it counts for less as trials grow
ramp_steps: 300             # the KL and L2 weights rise from zero over these steps

learning_rate: 0.008
warmup_steps: 30
plateau_steps: 200          # the learning rate halves after this many steps without a better score
weight_decay: auto          # 0.7, or 2.5 if causal: AdamW's, multiplied by 64 over the number of training trials
max_decay_scale: auto       # 2.5, or 1 if causal: the limit on that factor
decay_exponent: auto        # 0.5, or 1 if causal: the power to which that factor is raised where it is below 1
gradient_clip: 200.0
average_steps: 100          # validation and the finished model use a running mean of the weights
refit_steps: auto           # after selection, `train` continues on the drawn validation trials too; 0 turns it off.
                            # auto is about half of the best epoch's steps, up to 400, with at most 128 training trials
                            # (512 if the data has test trials)

posterior_samples: auto     # 16, or 0 if causal: averaged in smooth mode; 0 is one pass through the posterior's mean
filter_bins: 50             # longest window behind each bin in the causal modes and streams; not if causal
decoder: auto               # linear or recurrent; auto chooses on validation data
decoder_features: factors   # or rates, generator_states
decoder_lags: auto          # or a list of bins into the past, which selects the linear decoder
decoder_reads_activity: true  # the recurrent decoder also reads the normalised activity

source: null                # a checkpoint to fine-tune; it supplies every setting that is left at its default
source_session: null        # the one session of the source to start from; null averages them
steps: 150                  # fine-tuning on the source's channels ends with the epoch that reaches this
distillation_weight: 0.3    # in fine-tuning, of the factors' distance from the source's; 0 turns it off
