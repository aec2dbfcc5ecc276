# Lightning's own layout, in <run_dir>/csv. The run's metrics.csv is written with any logger.
_target_: lightning.pytorch.loggers.CSVLogger
save_dir: null   # the run directory
name: csv
