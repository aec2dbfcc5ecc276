name: gru

hidden_dim: 64              # the width of the GRU, whose states are the factors
dropout: 0.3                # of the normalised activity
likelihood: auto            # of the rates, which are read out from the states and do not shape them
warmup_bins: 5              # at the start of each window of a continuous recording, which the loss leaves out

learning_rate: 0.006
warmup_steps: 10
plateau_steps: 100          # the learning rate halves after this many steps without a better score
weight_decay: 0.05
gradient_clip: 200.0
average_steps: 50           # validation and the finished model use a running mean of the weights
