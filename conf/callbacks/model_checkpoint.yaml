# Keep the best few epochs in <run_dir>/checkpoints. They have no behaviour decoder; best.ckpt has.
model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: valid/score
  mode: max
  save_top_k: 3
