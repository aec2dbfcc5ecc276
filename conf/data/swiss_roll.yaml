# A point that wanders along and across a rolled-up sheet.
defaults:
  - loading
  - _self_

source: swiss_roll
n_trials: 250
n_bins: 100
n_channels: 40
noise: 0.5  # standard deviation of each channel's Gaussian noise; the signal's is under one
bin_s: 0.02
seed: 0
