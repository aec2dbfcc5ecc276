# Tune a model's settings over many trials, and keep the best model and an ensemble.
#
# Examples:
#   lfads-suite sweep sweep=search sweep.trials=40 data=file data.path=day0.h5
#   lfads-suite sweep sweep=pbt sweep.minutes=30 data=file data.path=day0.h5 run_dir=runs/pbt
#   lfads-suite sweep '+sweep.space.model.factor_dim=[8,16,32]' '+sweep.space.model.dropout={low:0,high:0.6}'
#   lfads-suite sweep run_dir=runs/pbt resume=true sweep.minutes=60    # resume, with more time
#
# Main settings:
#   sweep=search|pbt            Optuna's sampler with early stopping, or population-based training
#   sweep.trials, sweep.minutes the budget
#   sweep.space.KEY             [choices], {low: , high: , log: true}, or null to leave a key out
#   sweep.folds                 the folds on which the best trials are cross-validated; 1 turns that off
#   sweep.address               a Ray cluster to join; by default the trials run on this machine
#   sweep.cores, sweep.trials_per_gpu, sweep.ensemble
#   and every setting of `train`. A setting that you give a value is not searched.
#
# Add `--cfg job` to list every setting with its value.
defaults:
  - shared/hydra
  - _self_
  - sweep: search
  - model: lfads
  - data: lorenz
  - trainer: auto
  - optimizer: adamw
  - scheduler: null
  - callbacks: none
  - logger: wandb
  - experiment: null

seed: 0
patience: auto   # epochs without a better validation score before a trial, or the population, stops
run_dir: null    # default: runs/<date-time>-sweep-<model>
resume: false
