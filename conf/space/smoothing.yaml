model:
  smoothing_s: [auto, 0.01, 0.02, 0.03, 0.045, 0.07, 0.1, 0.15, 0.25, 0.5]
  square_root: [false, true]
