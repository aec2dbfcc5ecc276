# @package optimizer.scheduler
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: ${trainer.max_epochs}
interval: epoch   # or step
