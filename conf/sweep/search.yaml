method: search
trials: 24            # null starts new trials until the time is up
minutes: null         # training stops after this long, counted over resumes

space: {}             # added to the model's own space in conf/space
default_space: true   # false searches only the keys in `space`
round_epochs: auto    # trials are compared after whole rounds; auto is a third of the model's default patience
ensemble: 8           # most members in ensemble.ckpt
folds: auto           # validation folds on which the best trials and the defaults are ranked and combined;
                      # auto is up to 5 with at most 256 training trials, and otherwise 1

address: null         # host:port of a Ray cluster's head, or auto for one that runs on this machine
cores: auto           # of this machine, when there is no address
threads: auto         # for each trial; auto divides the cores among the trials that can run at once
trials_per_gpu: 8     # trials that train concurrently on each GPU
