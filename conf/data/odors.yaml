# Odour responses: a transient at onset, a fixed point while the odour lasts, a transient at offset.
defaults:
  - loading
  - _self_

source: odors
n_trials: 150
n_bins: 80
n_channels: 60
n_conditions: 5
bin_s: 0.05
rate_hz: 15.0
seed: 0
