# How any recording is split and batched.
batch_size: 32
valid_fraction: 0.2  # drawn from the training trials when the data has no validation trials
window_s: auto       # continuous data: length of a window; auto is about a second, or longer for a slow signal
overlap: 0.5         # continuous data: share of a window that it has in common with the next
clean: true          # treat zero padding and array-wide artefacts as missing, and fit scaled counts as counts
memory_gb: null      # memory cap: files too large for it are read from disk as they are needed
