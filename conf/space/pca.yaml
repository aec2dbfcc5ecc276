model:
  factor_dim: [auto, 2, 4, 6, 8, 12, 24, 32, 48]
  square_root: [true, false]
