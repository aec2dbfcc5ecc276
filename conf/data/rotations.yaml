# Rotations whose phase and amplitude are set by the preparatory state, as in motor cortex.
defaults:
  - loading
  - _self_

source: rotations
n_trials: 320
n_bins: 50
n_channels: 60
n_conditions: 16
bin_s: 0.01
rate_hz: 30.0
frequencies_hz: [2.5, 1.0]
rotating: true  # false: the same oscillations, with no rotation
seed: 0
