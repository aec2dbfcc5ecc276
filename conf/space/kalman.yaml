model:
  tuning_shrinkage: {low: 0.05, high: 20.0, log: true}
  noise_shrinkage: {low: 0.1, high: 100.0, log: true}
