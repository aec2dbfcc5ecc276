# An angle that drifts and diffuses around a ring bent like a saddle.
defaults:
  - loading
  - _self_

source: ring
n_trials: 250
n_bins: 100
n_channels: 40
noise: 0.5  # standard deviation of each channel's Gaussian noise; the signal's is under one
bin_s: 0.02
seed: 0
