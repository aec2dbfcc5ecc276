name: lds

factor_dim: auto            # auto is a third of the held-in channels, up to 16
initial_timescale_s: 0.1    # of every latent, before EM
likelihood: auto            # scores the rates: poisson for whole counts, else gaussian
square_root: false          # model the square roots of counts; other data is left as it is
decoder: auto               # linear or recurrent; auto chooses on validation data
decoder_features: factors   # or rates
decoder_lags: auto          # or a list of bins into the past, which selects the linear decoder
