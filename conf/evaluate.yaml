# Score a trained model on a recording, or its decoder's stability across days.
#
# Examples:
#   lfads-suite evaluate checkpoint=runs/day0/best.ckpt data=file data.path=new.h5
#   lfads-suite evaluate checkpoint=runs/day0/best.ckpt data.path=new.h5 mode=filter output=scores.json
#   lfads-suite evaluate checkpoint=runs/day0/best.ckpt 'data.path=later/*.h5' stability=true
#
# Main settings:
#   checkpoint                  a run's best.ckpt
#   data.path                   a recording, a list or a glob; each is scored by its own split, or as a whole
#   data.*                      read settings; by default those of training
#   output                      a new JSON file for the printed scores and their intervals, or a directory,
#                               such as scores/, for one file an input
#   mode=smooth|filter|predict  from the whole trial, the bins so far, or those `horizon` bins before
#   session                     which of the model's sessions the recording belongs to
#   check_units=false           accept data that seems to be in other units than the training data
#   device=auto|cpu|cuda
#   experiment                  take the settings from an experiment file
#   model_class                 the import path of a model from outside the package
#   stability=true              align each recording with NoMAD, and score it causally beside controls; writes
#                               stability.csv, report.html and the aligned models to run_dir
#   chain=true                  with stability: align each day to the one before it, not to day 0
#   day_zero                    with stability: day 0's labelled file, for the GRU and Procrustes controls;
#                               default: the data in the config.yaml beside the checkpoint
defaults:
  - shared/hydra
  - model@nomad: nomad
  - _self_
  - data: file
  # An experiment that also describes training chooses from these groups. Their settings are not used.
  - model: null
  - trainer: null
  - optimizer: null
  - scheduler: null
  - callbacks: null
  - logger: null
  - experiment: null

checkpoint: ???
output: null
mode: null      # smooth, or filter with stability=true
horizon: 1
session: null
check_units: true
device: auto

stability: false
chain: false
day_zero: null
run_dir: null   # default: runs/<date-time>-stability
seed: 0
nomad:
  source: null  # `checkpoint` and `session` stand for source and source_session
