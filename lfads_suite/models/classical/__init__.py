"""What several of `smoothing`, `pca`, `fa`, `gpfa`, `lds` and `plds` share. Fitting is in float64.

    base.ClassicalModel                 held-in channels in (`channels`), held-out rates out (`regression`)
        static.StaticModel              smoothing: each bin stands alone after `kernel` has smoothed it
            static.StaticFactorModel    pca, fa
        temporal.TemporalModel          gpfa: the EM loop, with momentum
            state_space.StateSpaceModel lds, plds: linear dynamics

`linear` has the algebra of a linear-Gaussian read-out.
"""
