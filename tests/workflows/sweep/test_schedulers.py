"""The decisions of both schedulers, on synthetic learning curves whose optimum is known."""

import numpy as np
import pytest

from lfads_suite.workflows.sweep.schedulers import PopulationBasedScheduler, SuccessiveHalvingScheduler
from lfads_suite.workflows.sweep.space import Choices, Range
from lfads_suite.workflows.sweep.state import SweepState

SPACE = {"x": Range(low=0.0, high=1.0)}


def simulate_sweep(scheduler, gain, slots=3, fails=lambda segment: False):
    """Each epoch adds `gain(x, epoch)` to the score. Segments end in a random order."""
    state, running, rng = scheduler.state, [], np.random.default_rng(0)
    while True:
        while len(running) < slots and (segment := scheduler.get_next_segment()) is not None:
            assert (
                segment.parent is None or state.get_checkpoint_path(state.segments[segment.parent]).exists()
            )
            running.append(segment)
        if not running:
            return state
        segment = running.pop(rng.integers(len(running)))
        if fails(segment):
            state.update_segment(segment, status="diverged")
            continue
        rows = [row for before in state.get_lineage(segment)[::-1] for row in before.rows]
        for epoch in range(segment.start + 1, segment.until + 1):
            score = (rows[-1]["valid/score"] if rows else 0) + gain(segment.values["x"], epoch)
            rows.append({"epoch": epoch, "valid/score": score})
        best = max(rows, key=lambda row: row["valid/score"])
        state.update_segment(
            segment,
            status="paused",
            rows=rows[segment.start :],
            epoch=segment.until,
            best_score=best["valid/score"],
            best_epoch=best["epoch"],
            last_gain_epoch=best["epoch"],
        )
        state.get_checkpoint_path(segment).touch()
        state.prune_checkpoints(2)
        trained = ([s for s in segments if s.best_epoch > s.start] for segments in state.trials.values())
        expected = sorted(
            (max(s.best_score for s in segments) for segments in trained if segments), reverse=True
        )
        assert [best.best_score for best in state.ranking] == expected


def test_search_closes_in_on_the_optimum_and_stops_poor_trials(tmp_path):
    search = SuccessiveHalvingScheduler(SweepState(tmp_path), SPACE, {"x": 0.1}, 30, 1, 16, 0)
    state = simulate_sweep(search, lambda x, epoch: 1 - abs(x - 0.7))
    ends = [segments[-1] for segments in state.trials.values()]
    distances = np.array([abs(segment.values["x"] - 0.7) for segment in ends])
    stopped = np.array([segment.status == "stopped" for segment in ends])
    assert len(ends) == 30 and ends[0].values == {"x": 0.1}
    assert np.median(distances[15:]) < 0.12  # 0.25 for uniform draws
    assert sum(segment.epoch for segment in ends) < 0.7 * 30 * 16
    assert distances[stopped].mean() > distances[~stopped].mean()
    assert state.ranking[0] is ends[distances.argmin()] and state.ranking[0].epoch == 16
    assert SweepState(tmp_path).ranking == state.ranking and SweepState(tmp_path).segments == state.segments


def test_a_space_of_choices_is_never_repeated(tmp_path):
    space = {"x": Choices([0.1, 0.2, 0.3, 0.4]), "sizes": Choices([[], [8], [8, 8]])}
    search = SuccessiveHalvingScheduler(SweepState(tmp_path), space, {"x": 0.9, "sizes": [8]}, 50, 1, 2, 0)
    tried = [
        str(segments[0].values) for segments in simulate_sweep(search, lambda x, epoch: x).trials.values()
    ]
    assert len(tried) == len(set(tried)) == 12


@pytest.mark.parametrize("slots", [1, 3, 9])
def test_a_population_follows_a_moving_optimum(tmp_path, slots):
    def gain(x, epoch):
        return 1 - abs(x - epoch / 20)

    state = simulate_sweep(
        PopulationBasedScheduler(SweepState(tmp_path), SPACE, {"x": 0.5}, 8, 1, 20, 0, ["x"], None),
        gain,
        slots,
    )
    best_fixed = max(sum(gain(x, epoch) for epoch in range(1, 21)) for x in np.linspace(0, 1, 101))
    assert state.ranking[0].best_score > best_fixed
    assert all(0 <= segment.values["x"] <= 1 for segment in state.segments.values())
    assert [segment.epoch for segment in state.get_latest_segments("finished")] == [20] * 8


def test_a_population_replaces_failures_and_ends_when_it_stalls(tmp_path):
    population = PopulationBasedScheduler(SweepState(tmp_path), SPACE, {"x": 0.9}, 4, 2, 1000, 0, ["x"], 4)
    state = simulate_sweep(
        population, lambda x, epoch: x if epoch <= 6 else -0.1, fails=lambda segment: segment.number == 0
    )
    assert [segment.status for segment in state.trials[0]][0] == "diverged"
    assert [segment.epoch for segment in state.get_latest_segments("finished")] == [10] * 4


def test_a_population_that_only_fails_ends(tmp_path):
    population = PopulationBasedScheduler(SweepState(tmp_path), SPACE, {"x": 0.9}, 4, 2, 1000, 0, ["x"], 4)
    assert len(simulate_sweep(population, None, fails=lambda segment: True).segments) == 4
