# A recording on disk. docs/formats.md has an example for each format.
defaults:
  - loading
  - _self_

source: file
path: ???                # a file, a directory of .npy files, a glob, or a list of them
session: null            # default: the file's own, or its name
day: null

bin_s: null              # width of the file's bins, or of the bins to make from spike times
rebin_s: null            # merge bins into wider ones
axes: null               # order of the neural array's axes in the file, such as [channel, time]

time_unit: null          # s, ms or us, for times in arrays and tables; default: as the column's name says, or s
sample_rate_hz: null     # for times stored as sample or frame numbers
time_range_s: null       # [start, stop] over which to bin spike times; default: all of them
labels: null             # channels to keep, such as [good]; default: all but noise and rejected; all keeps all

trials: null             # an NWB interval table, or a table of trials or events; false reads NWB as continuous
align: null              # the column, array, event or events that trial_window_s is measured from; default: the trial's start
trial_window_s: null     # [before, after], such as [-0.25, 0.45]; default: each trial from start to stop

behavior: null           # a table or an array file, resampled to the bins
behavior_lag_s: null     # pair each bin with the behaviour this much later; default: 0
events: null             # a table of event names and times, counted in each bin as known inputs
signal_types: null       # how series or columns are resampled, such as {light: step}: continuous, count, step, degrees or radians

channel_offsets_s: null  # when each channel is sampled within a frame
subframes: null          # bins that a frame is divided into when there are offsets; default: 3

heldout_fraction: null   # share of the channels to reconstruct but never show to the model
heldout_seed: 0

# The name in the file of each field, with dots into structs and groups. false leaves a field out.
fields:
  neural: null           # this, behavior, inputs and spike_times also take a list, a glob or a group
  behavior: null
  inputs: null
  input_names: null
  behavior_names: null
  alignment_offset_s: null
  lengths: null
  split: null
  forward_bins: null
  start_s: null
  bin_s: null
  session: null
  session_start: null
  day: null
  heldout: null
  condition: null
  trial_id: null         # of each trial, or of each bin or spike
  channel_id: null
  true_rates: null
  true_latents: null
  spike_times: null      # one cell a unit, or one array with spike_units beside it
  spike_units: null
  behavior_times: null   # the behaviour's own clock
  channel_offsets_s: null
