model:
  factor_dim: [auto, 2, 4, 6, 8, 12, 24]
  initial_timescale_s: {low: 0.03, high: 0.5, log: true}
  square_root: [true, false]
