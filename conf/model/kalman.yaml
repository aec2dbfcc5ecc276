name: kalman

# What the state holds beside the behaviour. auto chooses on validation data, and 0 leaves one out.
lead_s: auto                # the behaviour this much later, since activity leads it
derivatives: auto           # how many derivatives of that later behaviour
integral_s: auto            # the behaviour's leaky integral, with this time constant

tuning_shrinkage: 1.0       # of each channel's tuning towards none; 1 is a prior as wide as the tuning in training
noise_shrinkage: 4.0        # of the noise towards independent channels, in bins for each channel
outlier_std: 4.0            # inference clips each channel this many standard deviations from its mean; null never
backend: auto               # reference, numba or triton
