# A null value is taken from the WANDB_* variable of that meaning, and failing that from the default in its comment.
mode: null         # offline; online sends the run to wandb's servers, and disabled turns wandb off
project: null      # lfads_suite
entity: null
name: null         # the run directory's name; in a multirun or a sweep, the job's overrides
tags: null         # a list
log_model: false   # whether to add best.ckpt to the run as an artifact
group: null        # in a multirun or a sweep, the name of its directory
