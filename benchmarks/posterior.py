"""Averaging 50 posterior samples, beside 50 passes of the reference loops.

python benchmarks/posterior.py [SIZE ...]
"""

import sys
import timeit

from workloads import LFADS, make_workload

import lfads_suite as ls
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config

SAMPLES = 50


def time_inference(model, neural, **settings):
    for name, value in settings.items():
        setattr(model.settings, name, value)
    return min(timeit.repeat(lambda: model.infer(neural), number=1, repeat=3))


def main(*names):
    for name in names or LFADS:
        neural, settings = make_workload(LFADS[name], LFADS[name].batch)
        config = train_config("lfads", trainer="cpu", **settings)
        model = fitting.make_model(config, fitting.make_data(config, [ls.Recording(neural, bin_s=0.02)]))
        ours = time_inference(model, neural, posterior_samples=SAMPLES)
        reference = SAMPLES * time_inference(model, neural, posterior_samples=1, backend="reference")
        print(f"{name:<9} ours {ours:.2f} s  reference {reference:.2f} s  speed-up {reference / ours:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
