# A bump of activity that holds a remembered angle, and drifts during the delay.
defaults:
  - loading
  - _self_

source: bump
n_trials: 400
n_bins: 30
n_channels: 80
n_conditions: 8
bin_s: 0.1
rate_hz: 20.0
diffusion: 0.04  # rad² a second
seed: 0
