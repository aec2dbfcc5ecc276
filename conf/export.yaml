# Write a causal model as an ONNX file, or a model's rates as a Neural Latents Benchmark submission.
#
# Examples:
#   lfads-suite export checkpoint=runs/causal/best.ckpt output=decoder.onnx
#   lfads-suite export checkpoint=runs/maze/best.ckpt data.path=mc_maze_small.h5 data.bin_s=0.005 output=submission.h5
#   lfads-suite export checkpoint=runs/maze/best.ckpt 'data.path=[train.h5,eval.h5]' data.bin_s=0.005 \
#       dataset=mc_maze output=submission.h5
#
# Main settings:
#   checkpoint                  a run's best.ckpt
#   output                      a new .onnx file for one step of a stream, or a new .h5 file for a submission
#   session                     for .onnx: the training session, if the model has several
#   adapt=true                  for .onnx: follow drift without labels, as model.stream(adapt=True) does
#   model_class                 the import path of a model from outside the package
#
# Settings for a submission, whose model was trained with the benchmark's held-out units:
#   data.path                   the benchmark's training and evaluation trials, in one file or two
#   dataset                     the benchmark's name for the data; default: from the file's name
#   data.*                      read settings; by default those of training
#   check_units=false           accept data that seems to be in other units than the training data
#   device=auto|cpu|cuda
defaults:
  - shared/hydra
  - data: file
  - _self_

checkpoint: ???
output: ???
session: null
adapt: false
dataset: null
check_units: true
device: auto
data:
  path: null
