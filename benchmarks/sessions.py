"""What stitching gains over one model a session, and what it costs a step.

    python benchmarks/sessions.py RECORDINGS [simulated] [real] [step] [--model lfads] [--seed 0]

RECORDINGS is the folder that holds two_sessions/. Scores are on test trials, which no model is chosen on.
"""

import argparse
import logging
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

import lfads_suite as ls
from lfads_suite.data.simulators.sessions import simulate_sessions
from lfads_suite.evaluation.scores import score
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config

REACH_BIN_S = 0.05  # nominal: each reach was resampled to 14 steps
TRIALS_PER_DIRECTION = 21


def train(name, recordings, **settings):
    config = train_config(name, **settings)
    data = fitting.make_data(config, recordings)
    model = fitting.make_model(config, data)
    fitting.fit_model(config, model, data)
    return model, data


def compare(sessions, names, args, **settings):
    """The mean over sessions of each named score, for each way of training."""
    ways = {
        "stitched": [sessions],
        "stitched, no conditions": [[replace(session, condition=None) for session in sessions]],
        "one model a session": [[session] for session in sessions],
    }
    for way, groups in ways.items():
        scores = []
        for group in groups:
            model, data = train(args.model, group, seed=args.seed, **settings)
            model.finalize_model(data)
            scores += [score(model, session).values("test") for session in group]
        means = (f"{name} {np.mean([s[name] for s in scores]):.3f}" for name in names)
        print(f"{way}: {'  '.join(means)}  (behaviour: {np.round([s['behavior_r2'] for s in scores], 3)})")


def simulated(args):
    """Four sessions, each with 24 trials to train and validate on."""
    sessions = simulate_sessions(4, n_trials=80, n_bins=30, seed=args.seed)
    sessions = [replace(s, split=np.where(np.arange(s.n_trials) < 24, "train", "test")) for s in sessions]
    compare(sessions, ("true_rates_r2", "behavior_r2"), args)


def real(args):
    """Two reaching sessions with unmatched units; every third trial is a test trial."""
    sessions = []
    for name in ("source", "target"):
        arrays = np.load(args.recordings / "two_sessions" / f"{name}.npz")
        trial = np.arange(len(arrays["neural"]))
        labels = {"condition": trial // TRIALS_PER_DIRECTION, "split": np.where(trial % 3, "train", "test")}
        sessions.append(ls.Recording(arrays["neural"], REACH_BIN_S, arrays["vel"], session=name, **labels))
    compare(sessions, ("r2", "behavior_r2"), args, likelihood="gaussian")


def step(args):
    """The same 400 trials of 50 bins and 100 channels as one session and as 20, with validation included."""
    neural = np.random.default_rng(0).poisson(0.3, (400, 50, 100))
    times = {}
    for count in (1, 20):
        sessions = [
            ls.Recording(part, 0.02, session=str(i)) for i, part in enumerate(np.split(neural, count))
        ]
        history = train(args.model, sessions, max_epochs=12, patience=None)[0].training_state.history
        epochs = np.diff([row["elapsed_s"] for row in history]) / history[0]["step"]
        times[count] = 1e3 * statistics.median(epochs)
    print(
        f"ms a step: 1 session {times[1]:.2f}, 20 sessions {times[20]:.2f}, ratio {times[20] / times[1]:.2f}"
    )


def main():
    parts = {part.__name__: part for part in (simulated, real, step)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", nargs="+", default=["lfads"], dest="models")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for args.model in args.models:  # noqa: B020
        for name in args.parts:
            print(f"{args.model}, {name}")
            parts[name](args)


if __name__ == "__main__":
    main()
