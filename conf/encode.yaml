# Predict each neuron from task features, with four models compared on held-out frames.
#
# Examples:
#   lfads-suite encode                                   # on simulated calcium
#   lfads-suite encode data=file data.path=calcium.h5    # the file's `inputs` are the features
#   lfads-suite encode data=file data.path=traces.npy 'data.axes=[channel,time]' data.bin_s=0.2 data.events=events.csv
#   lfads-suite encode 'models=[decay,cnn]' 'groups={cues:[cue_1,cue_2],movement:[speed_1]}'
#
# Main settings:
#   models                      any of linear, decay, polynomial, cnn
#   window, causal              the frames of features that a prediction may use
#   ablation, groups            fit again without each feature, or each named group of features
#   seeds, seed, run_dir
#
# Add `--cfg job` to list every setting with its value.
defaults:
  - shared/hydra
  - _self_
  - data: calcium

models: [linear, decay, polynomial, cnn]

window: 40          # frames of features that a prediction may use; also the gap between blocks
target_frame: null  # the frame of the window that is predicted, from 1; default: three quarters along
causal: false       # predict the window's last frame, so that no later feature is used
decay_s: null       # time constant of `decay` and `polynomial`; default: chosen in the training frames

cnn_width: 64
cnn_steps: 800      # at most; training stops once a training fold that it leaves out stops improving
seeds: 3            # fits of the cnn, from `seed` on

ablation: true      # fit every model again without each group of features
groups: null        # such as {movement: [speed, licks], cues: [0, 1]}; default: each feature alone

seed: 0
run_dir: null       # default: runs/<date-time>-encode
