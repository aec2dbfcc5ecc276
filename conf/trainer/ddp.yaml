# One process a device. data.batch_size is the total, divided among them.
defaults:
  - auto
  - _self_

devices: auto         # every GPU, or two processes on the CPU
