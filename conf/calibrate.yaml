# Refit a kalman or meta_kf model on a few labelled trials of a new session.
#
# Examples:
#   lfads-suite calibrate checkpoint=runs/day0/best.ckpt data.path=first_trials.h5 output=day30.ckpt
#   lfads-suite calibrate checkpoint=runs/day0/best.ckpt data.path=day30.h5 trials=8 output=day30.ckpt
#
# Main settings:
#   checkpoint                  the best.ckpt of a kalman or meta_kf run
#   data.path                   a recording with behaviour; its channels may be new ones
#   trials                      fit on this many trials from the start, and score on the rest; default: fit on all
#   data.*                      read settings; by default those of training
#   output                      a new checkpoint file, for `infer`, `evaluate` and streams
#   session                     the training session that the recording resembles most
#   device=cpu|cuda|auto
defaults:
  - shared/hydra
  - _self_
  - data: file

checkpoint: ???
output: ???
trials: null
session: null
device: cpu
