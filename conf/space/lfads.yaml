model:
  learning_rate: {low: 0.003, high: 0.025, log: true}
  dropout: {low: 0.0, high: 0.5}
  coordinated_dropout: {low: 0.05, high: 0.7}
  channel_dropout: {low: 0.0, high: 0.35}
  kl_ic_weight: {low: 0.03, high: 1.5, log: true}
  kl_input_weight: {low: 0.05, high: 2.0, log: true}
  l2_generator_weight: [0.0, 30.0, 300.0, 3000.0]
  l2_controller_weight: [0.0, 30.0, 300.0, 3000.0]
  read_out_precision: {low: 1.0, high: 50.0, log: true}
  weight_decay: {low: 0.2, high: 4.0, log: true}
