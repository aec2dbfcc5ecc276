# Calcium traces of neurons that respond nonlinearly to four of the task features.
defaults:
  - loading
  - _self_

source: calcium
n_bins: 5845
n_channels: 100
n_features: 15
bin_s: 0.1
noise: 0.4     # relative to each neuron's signal
related: true  # false: the neurons follow features that are not given
seed: 0
