# One recording for each of `days`, whose channels drift further from day 0's as the days pass.
defaults:
  - loading
  - _self_

source: drift
days: [0]
path: null      # a native file to lay the drift on; null is a Lorenz system of the size below
n_trials: 240
n_bins: 40
n_channels: 60
bin_s: 0.02
rate_hz: 15.0
lost: 0.01      # a channel's chance, each day, of falling silent
swapped: 0.03   # its chance, each day, of trading places with another
retuned: 0.02   # the share of its activity that passes to another channel each day, on average
gain: 0.08      # the spread of its log gain after one day; it grows with the root of the days
baseline: 0.08  # the spread of its added baseline, as a share of the mean, likewise
seed: 0
