# Compare models on one split, one set of held-out neurons and one decoder protocol.
#
# Examples:
#   lfads-suite compare 'models=[fa,gpfa,dfine,lfads]' data=file data.path=day0.h5
#   lfads-suite compare 'models=[gpfa,runs/day0/best.ckpt]' data=file data.path=day0.h5
#   lfads-suite compare 'models=[fa,lds]' 'factor_dims=[4,8,16]' settings.fa.smoothing_s=0.05
#   lfads-suite compare data=file 'data.path=[a.h5,b.h5,c.h5]' 'heldout_sessions=[c]'
#
# Main settings:
#   models                      names of models, and paths of checkpoints
#   settings.MODEL.KEY          a setting of one model; settings.LABEL.name=MODEL lists a model twice
#   factor_dims                 latent dimensions to choose from, on the validation trials
#   heldout_sessions            test on these whole sessions, and train on the others
#   seeds, seed, trainer, run_dir
#
# Add `--cfg job` to list every setting with its value.
defaults:
  - shared/hydra
  - _self_
  - data: lorenz
  - trainer: auto

models: auto               # smoothing, fa, gpfa and lds, and the gru baseline if the data has behaviour
settings: {}
factor_dims: null

test_fraction: 0.2         # of the trials, when the data has no split of its own
heldout_fraction: 0.25     # of the channels, when neither the data nor a checkpoint holds any out; null for none
heldout_sessions: []

decoder_features: factors  # or rates
decoder_lags: [0]          # bins into the past
horizon: 1                 # bins ahead for forward prediction, when the test trials have no forward bins
neuron_groups: 8           # left out in turn; as many as the channels leaves out each alone, and 0 skips it
psth_smoothing_s: 0.04     # standard deviation of the kernel on the recorded PSTHs

seeds: 3                   # fits of each model that is trained by gradient steps, from `seed` on
seed: 0                    # also draws the split and the held-out channels
patience: auto
run_dir: null              # default: runs/<date-time>-compare
