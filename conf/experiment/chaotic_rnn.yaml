# @package _global_
# Infer the time of an input pulse that the model is not told about.
defaults:
  - override /data: chaotic_rnn

model:
  inferred_input_dim: 1
