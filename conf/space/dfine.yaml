model:
  factor_dim: [8, 16, 32]
  manifold_dim: [8, 16, 32]
  learning_rate: {low: 0.002, high: 0.03, log: true}
  coordinated_dropout: {low: 0.1, high: 0.6}
  channel_dropout: {low: 0.0, high: 0.3}
  smoothing_weight: {low: 0.2, high: 5.0, log: true}
  weight_decay: {low: 0.03, high: 3.0, log: true}
