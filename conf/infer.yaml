# Write a trained model's rates, factors and decoded behaviour for a recording.
#
# Examples:
#   lfads-suite infer checkpoint=runs/day0/best.ckpt data=file data.path=new.h5 output=out.h5
#   lfads-suite infer checkpoint=runs/day0/best.ckpt data.path=new.nwb data.bin_s=0.02 output=out.nwb mode=filter
#   lfads-suite infer checkpoint=runs/day0/best.ckpt 'data.path=later/*.h5' output=outputs/
#
# Main settings:
#   checkpoint                  a run's best.ckpt
#   data.path                   a recording, a list or a glob, with the channels and bin width of training
#   data.*                      read settings; by default those of training
#   output                      a new .h5, .npz, .mat or .nwb file, or a directory for one file an input
#   output_format=h5            the suffix of the files in such a directory
#   mode=smooth|filter|predict  from the whole trial, the bins so far, or those `horizon` bins before
#   uncertainty=true            add rates_std, factors_std and behavior_std
#   session                     which of the model's sessions the recording belongs to
#   check_units=false           accept data that seems to be in other units than the training data
#   device=auto|cpu|cuda
#   experiment                  take the settings from an experiment file
#   model_class                 the import path of a model from outside the package
defaults:
  - shared/hydra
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
output: ???
output_format: null
mode: smooth
horizon: 1
uncertainty: false
session: null
check_units: true
device: auto
