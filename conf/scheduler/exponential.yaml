# @package optimizer.scheduler
_target_: torch.optim.lr_scheduler.ExponentialLR
gamma: 0.99
interval: epoch   # or step
