_target_: torch.optim.SGD
momentum: 0.9
fused: true
learning_rate_scale: 0.1   # the losses are sums over a trial, so their gradients are large
scheduler: null
