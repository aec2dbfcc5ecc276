import numpy as np
import pytest
from scipy.stats import f_oneway

from lfads_suite.analysis import bump_drift, discriminability, separation, targeted_dimensionality_reduction
from lfads_suite.data.simulators import odors
from lfads_suite.data.simulators.bump import simulate_bump
from lfads_suite.data.simulators.context_task import simulate_context_task
from lfads_suite.errors import UserError


@pytest.fixture(scope="module")
def task():
    recording = simulate_context_task()
    inputs = dict(zip(recording.input_names, recording.inputs[:, 0].T, strict=True))
    return recording, {"choice": recording.behavior[:, 0, 0]} | inputs


def test_targeted_axes_follow_the_simulated_directions(task):
    recording, variables = task
    result = targeted_dimensionality_reduction(recording.neural, recording.bin_s, variables)
    rates = recording.true_rates.reshape(-1, 80)
    design = np.column_stack([recording.true_latents.reshape(-1, 4), np.ones(len(rates))])
    true = np.linalg.lstsq(design, rates / recording.neural.std(axis=(0, 1)))[0][:4]
    cosines = true @ result.axes / np.linalg.norm(true, axis=1, keepdims=True)
    assert (np.diag(cosines) > 0.9).all()
    np.testing.assert_allclose(result.axes.T @ result.axes, np.eye(4), atol=1e-10)
    assert (result.p_values < 1e-10).all()
    assert result.peak_s[0] > 0.6 and result.peak_s[1] == pytest.approx(0.375, abs=0.1)
    assert len(result.plot().axes) == 4


def test_a_variable_that_only_correlates_with_an_encoded_one_gets_no_support():
    p = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        encoded = rng.normal(size=60)
        rates = encoded[:, None, None] * rng.normal(size=(4, 10)) + rng.normal(size=(60, 4, 10))
        variables = {"encoded": encoded, "bystander": encoded + rng.normal(size=60)}
        p.append(targeted_dimensionality_reduction(rates, 0.1, variables).p_values)
    passed = (np.array(p) < 0.05).sum(axis=0)
    assert passed[0] == 100 and passed[1] <= 11


def test_collinear_and_constant_variables_are_named(task):
    recording, variables = task
    extra = {"sum": variables["motion"] + variables["colour"]}
    with pytest.raises(UserError, match="motion, colour, sum are collinear"):
        targeted_dimensionality_reduction(recording.neural, 0.025, variables | extra)
    with pytest.raises(UserError, match="day is the same in every trial"):
        targeted_dimensionality_reduction(recording.neural, 0.025, {"day": np.ones(600)})


def test_odours_are_told_apart_best_in_the_transient():
    recording = odors.simulate_odors()
    result = discriminability(recording.neural, recording.bin_s, recording.condition)
    assert result.peak_s == pytest.approx(4 * (odors.ONSET + odors.TRANSIENT_PEAK), abs=0.06)
    before, transient, fixed_point = slice(0, 8), slice(9, 15), slice(35, 55)
    assert result.p_values[before].min() > 0.05 and result.p_value < 0.01
    assert result.ratio.max() > 3 * result.ratio[fixed_point].mean()
    assert result.speed[transient].mean() > 3 * result.speed[fixed_point].mean()
    true = recording.true_rates[:5, result.ratio.argmax()]
    assert result.distance.max() == pytest.approx(np.sqrt(2 * true.var(axis=0, ddof=1).sum()), rel=0.1)
    assert len(result.plot().axes) == 3


def test_the_ratio_agrees_with_an_analysis_of_variance_and_skips_padding():
    condition = np.arange(30) % 3
    rates = np.random.default_rng(0).normal(size=(30, 3, 1)) + 2 * condition[:, None, None]
    rates[:6, 1:] = rates[:20, 2:] = np.nan
    ratio = discriminability(rates, 0.1, condition).ratio
    for time, first, repeats in ((0, 0, 10), (1, 6, 8)):
        f = f_oneway(*(rates[first + offset :: 3, time, 0] for offset in range(3))).statistic
        assert ratio[time] == pytest.approx(np.sqrt(2 * (f - 1) / repeats))
    assert np.isnan(ratio[2])


def test_stretches_of_bins_give_the_same_and_the_input_is_left_alone(monkeypatch):
    condition = np.arange(30) % 3
    rates = np.random.default_rng(0).poisson(1 + condition[:, None, None] * np.arange(7)[:, None], (30, 7, 4))
    rates = rates.astype(np.float32)
    rates[:20, 4] = rates[3, 1, 2] = np.nan
    rates.flags.writeable = False
    whole = discriminability(rates, 0.1, condition, shuffles=9)
    monkeypatch.setattr(separation, "CHUNK_VALUES", 1)
    for name, values in vars(discriminability(rates, 0.1, condition.astype(str).astype(object), 9)).items():
        np.testing.assert_allclose(values, getattr(whole, name), err_msg=name)
    assert np.isnan(whole.speed).tolist() == [True, False, False, False, True, True, False]
    with pytest.raises(UserError, match="missing for some trials"):
        discriminability(rates, 0.1, ["a", "b", None] * 10)


def test_identical_conditions_are_not_told_apart():
    noise = np.random.default_rng(0).normal(size=(60, 24, 10, 3)).cumsum(axis=2)
    p = np.array([discriminability(rates, 0.1, np.arange(24) % 4, shuffles=19).p_value for rates in noise])
    assert (p <= 0.05).sum() <= 7


@pytest.mark.parametrize("conditions", [np.zeros(6), np.arange(6)])
def test_discriminability_needs_conditions_and_repeats(conditions):
    with pytest.raises(UserError, match="at least 2 conditions and repeated trials"):
        discriminability(np.ones((6, 4, 2)), 0.1, conditions)


def angles(recording):
    return recording.condition * np.pi / 4, np.angle(recording.behavior[:, 0] @ [1, 1j])


def test_the_bump_drifts_towards_the_error():
    recording = simulate_bump()
    result = bump_drift(recording.neural, recording.bin_s, *angles(recording))
    miss = np.angle(np.exp(1j * result.angle) / (recording.true_latents @ [1, 1j]))
    assert miss.std() < 0.15
    assert result.diffusion == pytest.approx(0.04, rel=0.25)
    assert result.correlation[0] < 0.3 and result.correlation[-1] > 0.85 and result.p_value < 0.01
    assert len(result.plot().axes) == 3


def test_a_bias_shared_by_neurons_and_behaviour_is_not_taken_for_drift():
    p = []
    for seed in range(40):
        recording = simulate_bump(n_trials=48, n_bins=5, n_channels=20, diffusion=0, seed=seed)
        target, reported = angles(recording)
        mislabelled = target + 0.3 * np.sin(2 * target)
        p.append(bump_drift(recording.neural, 0.1, mislabelled, reported, shuffles=39).p_value)
    assert (np.array(p) <= 0.05).sum() <= 5


def test_bump_drift_refuses_degrees_and_two_targets():
    recording = simulate_bump(n_trials=24, n_bins=3)
    target, reported = angles(recording)
    for given in ((np.rad2deg(target), reported), (target, np.rad2deg(reported))):
        with pytest.raises(UserError, match="radians"):
            bump_drift(recording.neural, 0.1, *given)
    with pytest.raises(UserError, match="at least 3 target angles"):
        bump_drift(recording.neural, 0.1, np.pi * (target > 2), reported)


def test_the_order_of_trials_changes_nothing():
    recording = simulate_bump(n_trials=48, n_bins=4, n_channels=10, diffusion=0)
    target, reported = angles(recording)

    def p_values(order):
        rates = recording.neural[order]
        return [
            bump_drift(rates, 0.1, target[order], reported[order]).p_value,
            discriminability(rates, 0.1, (reported > target)[order] ^ (order % 3 == 0)).p_value,
            *targeted_dimensionality_reduction(rates, 0.1, {"x": np.cos(target)[order]}).p_values,
        ]

    np.testing.assert_allclose(p_values(np.random.default_rng(0).permutation(48)), p_values(np.arange(48)))
