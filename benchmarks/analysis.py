"""Each analysis on its simulator and on data without the effect. docs/analysis.md has the results."""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.ndimage import gaussian_filter1d

import lfads_suite as ls
from lfads_suite import analysis
from lfads_suite.data.simulators.bump import simulate_bump
from lfads_suite.data.simulators.context_task import simulate_context_task
from lfads_suite.data.simulators.odors import simulate_odors
from lfads_suite.data.simulators.rotations import simulate_rotations
from lfads_suite.report.page import Section, write_page

NULL_RECORDINGS = 400


def rotations(recording: ls.Recording, **options: int) -> analysis.Rotations:
    smoothed = gaussian_filter1d(recording.neural, 2, axis=1)
    return analysis.jpca(smoothed, recording.bin_s, recording.condition, **options)


def axes(recording: ls.Recording, **extra: np.ndarray) -> analysis.TargetedAxes:
    inputs = dict(zip(recording.input_names, recording.inputs[:, 0].T, strict=True))
    variables = {"choice": recording.behavior[:, 0, 0]} | inputs | extra
    return analysis.targeted_dimensionality_reduction(recording.neural, recording.bin_s, variables)


def drift(recording: ls.Recording, **options: int) -> analysis.BumpDrift:
    target, reported = recording.condition * np.pi / 4, np.angle(recording.behavior[:, 0] @ [1, 1j])
    return analysis.bump_drift(recording.neural, recording.bin_s, target, reported, **options)


def simulated() -> None:
    result = rotations(simulate_rotations())
    print("jPCA:", result.frequencies_hz[:2], "Hz, p =", result.p_value)
    print("Targeted axes, held-out r:", axes(simulate_context_task()).heldout_r)
    odors = simulate_odors()
    separation = analysis.discriminability(odors.neural, odors.bin_s, odors.condition)
    peak, plateau = separation.ratio.max(), separation.ratio[35:55].mean()
    print(f"Discriminability: {peak:.2f} at {separation.peak_s:.2f} s, {plateau:.2f} at the fixed point")
    bump = drift(simulate_bump())
    print(f"Bump: diffusion {bump.diffusion:.3f}, final r {bump.correlation[-1]:.2f}")

    p = []
    for seed in range(NULL_RECORDINGS):
        rng, odors = np.random.default_rng([seed, 1]), simulate_odors(40, 40, 20, seed=seed)
        results = [
            rotations(simulate_rotations(160, 50, 30, rotating=False, seed=seed), shuffles=39),
            analysis.discriminability(odors.neural, odors.bin_s, rng.permutation(odors.condition), 39),
            drift(simulate_bump(96, 10, 30, diffusion=0, seed=seed), shuffles=39),
        ]
        unrelated = axes(simulate_context_task(120, 10, 30, seed=seed), unrelated=rng.normal(size=120))
        p.append([result.p_value for result in results] + [unrelated.p_values[-1]])
    print("Null recordings at p <= 0.05 (jPCA, discriminability, bump, axes):", (np.array(p) <= 0.05).mean(0))


def recorded(recordings: Path, checkpoint: Path, page: Path | None) -> None:
    averages = loadmat(recordings / "reach_averages.mat")["dataTensor"].transpose(2, 0, 1)
    result = analysis.jpca(averages, 0.01)
    print(f"Reach averages: {result.frequencies_hz} Hz, R2 {result.r2:.2f}, p = {result.p_value}")

    maze, model = ls.read(recordings / "mc_maze_small.h5", bin_s=0.005), ls.load(checkpoint)
    output, test = model.infer(maze), maze.split == "test"
    movement = slice(40, 120)  # 200 to 600 ms, when the hand moves
    smoothed = gaussian_filter1d(maze.neural[:, :140], 8, axis=1)
    sections = []
    for name, rates in (("LFADS", output.rates[:, movement]), ("smoothed spikes", smoothed[:, movement])):
        result = analysis.jpca(rates[~test], maze.bin_s)
        print(
            f"{name}: {result.frequencies_hz} Hz; R2 {result.r2:.2f} (any dynamics "
            f"{result.unconstrained_r2:.2f}, shuffled {result.shuffled_r2.mean():.2f}, p = "
            f"{result.p_value}); unseen trials {result.score(rates[test])}"
        )
        sections.append(Section(f"Unseen trials, {name}", figures=[result.plot(rates[test])]))
    started = time.perf_counter()
    points = analysis.generator_fixed_points(model, output)
    print(
        f"Generator: {points.fixed.sum()} fixed and {(~points.fixed).sum()} slow points in "
        f"{time.perf_counter() - started:.1f} s, held-out R2 {points.heldout_r2:.2f}"
    )
    if page:
        write_page(page, "MC_Maze_Small", [*sections, Section("Fixed points", figures=[points.plot()])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["simulated", "recorded"])
    parser.add_argument("--recordings", type=Path, default=Path(), help="the folder of public recordings")
    parser.add_argument("--checkpoint", type=Path, default=Path("best.ckpt"), help="LFADS on MC_Maze_Small")
    parser.add_argument("--page", type=Path, help="an HTML file for the figures")
    arguments = parser.parse_args()
    np.set_printoptions(precision=3, suppress=True)
    if arguments.part == "simulated":
        simulated()
    else:
        recorded(arguments.recordings, arguments.checkpoint, arguments.page)
