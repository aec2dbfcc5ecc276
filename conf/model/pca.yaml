name: pca

factor_dim: auto            # auto is a third of the held-in channels, up to 16
smoothing_s: auto           # the kernel's standard deviation; 0 is none, and auto predicts hidden entries best
likelihood: auto            # scores the rates: poisson for whole counts, else gaussian
square_root: true           # model the square roots of counts; other data is left as it is
decoder: auto               # linear or recurrent; auto chooses on validation data
decoder_features: factors   # or rates
decoder_lags: auto          # or a list of bins into the past, which selects the linear decoder
