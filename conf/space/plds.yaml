model:
  factor_dim: [auto, 2, 4, 6, 8, 12, 24]
  initial_timescale_s: {low: 0.03, high: 0.5, log: true}
  log_rate_variance: {low: 0.05, high: 3.0, log: true}
