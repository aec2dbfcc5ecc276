# Poisson spikes from a chaotic network that gets one pulse a trial. The model is not told when.
defaults:
  - loading
  - _self_

source: chaotic_rnn
n_trials: 800
n_bins: 100
n_channels: 50
n_conditions: 80  # distinct initial states
bin_s: 0.01
gain: 1.5         # strength of the recurrence; 2.5 is strongly chaotic
max_rate_hz: 30.0
seed: 0
