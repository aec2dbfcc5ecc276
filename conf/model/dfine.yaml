name: dfine

factor_dim: 16              # the state of the linear system
manifold_dim: 16
hidden_dims: [64]           # of the encoder; the decoder mirrors them. [] makes both linear
steps_ahead: 4              # the loss is the mean over predictions 1 to this many bins ahead
likelihood: auto            # poisson, negative_binomial, gaussian, gamma or zero_inflated_gamma
backend: auto               # reference, numba or triton

coordinated_dropout: 0.3    # share of entries hidden from the encoder
channel_dropout: 0.05       # share of channels hidden for a whole trial
smoothing_weight: 1.0       # of the hidden entries' loss under the smoother; 0 leaves the prediction loss alone

supervised: false           # also learn a map from smoothed manifold factors to behaviour
behavior_weight: 10.0       # of its squared error in z-scores, in nats a bin
behavior_hidden_dims: [32]

learning_rate: 0.01
warmup_steps: 20
plateau_steps: 100          # the learning rate halves after this many steps without a better score
weight_decay: 0.5           # on the networks' weights
gradient_clip: 200.0
average_steps: 50           # validation and the finished model use a running mean of the weights

decoder: auto               # linear or recurrent; auto chooses on validation data
decoder_features: factors   # or manifold_factors, rates
decoder_lags: auto          # or a list of bins into the past, which selects the linear decoder
decoder_reads_activity: true  # the recurrent decoder also reads the normalised activity

source: null                # a checkpoint to fine-tune; it supplies every setting that is left at its default
source_session: null        # the one session of the source to start from; null averages them
steps: 150                  # fine-tuning on the source's channels ends with the epoch that reaches this
distillation_weight: 0.3    # in fine-tuning, of the factors' distance from the source's; 0 turns it off
