"""What `kalman` and `meta_kf` share: a Kalman filter whose state is the behaviour, fitted by least squares.

`base` is the model, `trials` its data, `least_squares` its two fits, and `observation` the evidence that a fit
finds in new activity.
"""
