# metrics.csv is still written.
defaults:
  - wandb
  - _self_

mode: disabled
