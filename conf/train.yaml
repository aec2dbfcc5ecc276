# Train a model and write a run directory with its checkpoint, outputs and report.
#
# Examples:
#   lfads-suite train                                    # LFADS on simulated Lorenz spikes
#   lfads-suite train data.path=day0.h5 run_dir=runs/day0
#   lfads-suite train model=dfine 'data.path=[a.h5,b.h5]' trainer.max_epochs=100
#   lfads-suite train run_dir=runs/day0 resume=true      # resume an interrupted run
#   lfads-suite train -m model.factor_dim=8,16,32        # one run for each value
#
# Main settings:
#   model=lfads                 one of {models}
#                               model.factor_dim, model.likelihood, model.learning_rate
#   data.path                   a file, a list or a glob; or data=lorenz or another simulator
#                               data.bin_s, data.fields.neural, data.batch_size, data.heldout_fraction
#   trainer=auto|cpu|gpu|ddp    where to train; trainer.max_epochs, trainer.devices
#                               and any argument of Lightning's Trainer, such as trainer.fast_dev_run=true
#   optimizer=adamw|sgd         scheduler=cosine|exponential
#   callbacks=model_checkpoint  or your own: +callbacks.mine._target_=mylab.Mine
#   logger=wandb|csv|tensorboard|none
#                               wandb stays offline unless logger.mode=online
#   ensemble_size=8             train several models concurrently, and use them as one
#   patience, seed, run_dir, resume
#
# Add `--cfg job` to list every setting with its value.
defaults:
  - shared/hydra
  - _self_
  - model: lfads
  - data: lorenz
  - trainer: auto
  - optimizer: adamw
  - scheduler: null
  - callbacks: none
  - logger: wandb
  - launcher: null
  - experiment: null

seed: 0
split_seed: null # draws the validation trials; default: seed
valid_fold: 0    # which of the 1 / data.valid_fraction validation sets of that draw to use
ensemble_size: 1 # more than 1 trains that many members, on different folds, and saves them as one model
concurrent_members: auto   # members that train at once: one for each core, or up to 32 on a GPU
patience: auto   # epochs without a better validation score before stopping; null never stops early
run_dir: null    # default: runs/<date-time>-<model>
resume: false
