# Two angles that drift and diffuse around a torus.
defaults:
  - loading
  - _self_

source: torus
n_trials: 250
n_bins: 100
n_channels: 40
noise: 0.5  # standard deviation of each channel's Gaussian noise; the signal's is under one
bin_s: 0.02
seed: 0
