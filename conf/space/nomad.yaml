model:
  learning_rate: {low: 0.001, high: 0.02, log: true}
  weight_decay: {low: 0.01, high: 3.0, log: true}
