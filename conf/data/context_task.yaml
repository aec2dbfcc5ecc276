# Context-dependent integration: motion and colour both arrive, and only the cued one is summed.
defaults:
  - loading
  - _self_

source: context_task
n_trials: 600
n_bins: 30
n_channels: 80
bin_s: 0.025
rate_hz: 30.0
seed: 0
