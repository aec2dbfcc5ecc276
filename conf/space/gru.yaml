model:
  hidden_dim: [32, 64, 128]
  dropout: {low: 0.0, high: 0.6}
  learning_rate: {low: 0.001, high: 0.02, log: true}
  weight_decay: {low: 0.01, high: 1.0, log: true}
