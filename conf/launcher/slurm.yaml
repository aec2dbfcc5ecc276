# @package _global_
# Submit each job of a multirun to SLURM; needs the `slurm` extra.
#   lfads-suite train -m launcher=slurm hydra.launcher.partition=gpu trainer=ddp trainer.devices=4
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    name: lfads-suite
    nodes: ${trainer.num_nodes}
    tasks_per_node: ${lfads_suite.task_count:${trainer.devices}}
    gpus_per_node: ${lfads_suite.gpu_count:${trainer.devices},${trainer.accelerator}}
    cpus_per_task: 4
    mem_gb: 32
    timeout_min: 240
    max_num_timeout: 3   # requeues at the time limit; each resumes from last.ckpt
