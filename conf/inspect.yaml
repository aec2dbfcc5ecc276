# Show what a recording holds and what looks wrong in it.
#
# Examples:
#   lfads-suite inspect data=file data.path=session.nwb data.bin_s=0.02
#   lfads-suite inspect data.path=day0.h5 output=day0.html
#
# Main settings:
#   data.path   a file, a Kilosort or suite2p directory, or a glob
#   data.bin_s  the bin width in seconds, if the file has none
#   output      also write a page with a raster and rates to this new .html file
defaults:
  - shared/hydra
  - _self_
  - data: file

output: null
