# @package _global_
# Each command writes its own files, so Hydra writes none.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${lfads_suite.multirun_directory:}
    subdir: .
