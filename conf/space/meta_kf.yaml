model:
  learner_dim: [16, 32, 64]
  extra_features: [0, 2, 4, 8]
  smoothing_weight: {low: 0.3, high: 10.0, log: true}
  learning_rate: {low: 0.003, high: 0.05, log: true}
  weight_decay: {low: 0.01, high: 1.0, log: true}
