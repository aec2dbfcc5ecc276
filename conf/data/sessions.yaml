# Short sessions that see one Lorenz system through different neurons.
defaults:
  - loading
  - _self_

source: sessions
n_sessions: 6
n_trials: 40    # these three are the largest session's; others are up to a quarter smaller
n_bins: 40
n_channels: 24
n_conditions: 8
bin_s: 0.02
rate_hz: 10.0
seed: 0
