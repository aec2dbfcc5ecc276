# A second stopping rule, on any logged value. The `patience` setting still applies.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: valid/score
  mode: max
  patience: 20
  min_delta: 0.0
