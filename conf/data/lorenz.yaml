# Poisson spikes driven by a Lorenz system.
defaults:
  - loading
  - _self_

source: lorenz
n_trials: 400
n_bins: 100
n_channels: 40
n_conditions: 40  # distinct initial states
bin_s: 0.01
rate_hz: 15.0     # each channel's mean
seed: 0
