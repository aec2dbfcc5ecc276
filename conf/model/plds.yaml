name: plds

factor_dim: auto            # auto is a third of the held-in channels, up to 16
initial_timescale_s: 0.1    # of every latent, before EM
log_rate_variance: 2.0      # the prior's expectation for a channel; lower it to shrink the loadings more
decoder: auto               # linear or recurrent; auto chooses on validation data
decoder_features: factors   # or rates
decoder_lags: auto          # or a list of bins into the past, which selects the linear decoder
