name: meta_kf

learner: lstm               # or transformer
learner_dim: 32             # a multiple of 4
context_bins: 32            # how far back each of the transformer's two layers looks
extra_features: 4           # functions of the behaviour that the read-in estimates, beyond one a column
factor_dim: auto            # of the manifold; auto is the number of those features
outlier_std: 4.0            # inference clips each channel this many standard deviations from its mean; null never
backend: auto               # reference, numba or triton

episodes: 8                 # in one step
support_trials: 20          # at most; each step draws a number from a fifth of this up
query_trials: 8
drift: 1.0                  # greatest severity of the simulated drift; 0 leaves the real one between sessions
smoothing_weight: 3.0       # of the smoothed behaviour's error; 0 trains on the filtered behaviour alone

learning_rate: 0.02
warmup_steps: 10
plateau_steps: 60           # the learning rate halves after this many steps without a better score
weight_decay: 0.1           # on the learner's weights
gradient_clip: 1.0
average_steps: 50           # validation and the finished model use a running mean of the weights
