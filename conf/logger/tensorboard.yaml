# View with: tensorboard --logdir <run_dir>
_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: null   # the run directory
name: tensorboard
version: ""      # a resumed run adds to the same curves
default_hp_metric: false
