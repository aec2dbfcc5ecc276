# The learning rate, warm-up, weight decay and clipping are the model's settings, such as model.learning_rate.
_target_: torch.optim.AdamW
betas: [0.9, 0.99]
fused: true                # only a fused optimiser is part of the CUDA graph
learning_rate_scale: 1.0   # multiplies model.learning_rate
scheduler: null            # null halves the learning rate on each plateau; see conf/scheduler/
