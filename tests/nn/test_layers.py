"""Likelihoods, metrics and the decoder against SciPy, scikit-learn and nlb_tools."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from lfads_suite import metrics
from lfads_suite.data.module import Moments
from lfads_suite.nn import decoder, likelihoods

SESSION = torch.zeros(4, dtype=torch.int64)


def zero_inflated(values, mean, shape, event_size):
    nonzero = -np.expm1(-mean / event_size)
    positive = np.log(nonzero) + stats.gamma.logpdf(values, shape, scale=mean / nonzero / shape)
    return np.where(values > 0, positive, -mean / event_size)


@pytest.mark.parametrize(
    "kind, expected",
    [
        (likelihoods.Poisson, lambda y, mean, p: stats.poisson.logpmf(y, mean)),
        (likelihoods.NegativeBinomial, lambda y, mean, p: stats.nbinom.logpmf(y, p[0], p[0] / (p[0] + mean))),
        (likelihoods.Gaussian, lambda y, mean, p: stats.norm.logpdf(y, mean, 2 * p[0] ** 0.5)),
        (likelihoods.Gamma, lambda y, mean, p: stats.gamma.logpdf(y, p[0], scale=mean / p[0])),
        (likelihoods.ZeroInflatedGamma, lambda y, mean, p: zero_inflated(y, mean, *p)),
    ],
)
def test_log_probabilities_equal_scipy(kind, expected):
    torch.manual_seed(0)
    likelihood = kind((1, 3))
    likelihood.fit(Moments(torch.ones(1, 3), torch.full((1, 3), 4.0)))
    parameters = [parameter.data.normal_().exp().numpy() for parameter in likelihood.parameters()]
    signal = torch.randn(4, 5, 3, requires_grad=True)
    values = torch.poisson(torch.ones(4, 5, 3)) + (kind is likelihoods.Gamma)
    mean = likelihood.mean(signal, SESSION)
    actual = likelihood.log_prob(signal, values, SESSION).detach()
    np.testing.assert_allclose(actual, expected(values.numpy(), mean.detach().numpy(), parameters), atol=2e-4)
    torch.testing.assert_close(likelihood.link(mean, SESSION), signal)
    # Missing entries arrive as zeros.
    likelihood.log_kernel(signal, torch.zeros(4, 5, 3), SESSION).sum().backward()
    assert signal.grad.isfinite().all()


def spikes_and_rates():
    """Neurons at 1 Hz and 50 Hz and a silent one, with missing entries and one zero rate."""
    rng = np.random.default_rng(0)
    rates = np.array([0.02, 1.0, 0.01]) * rng.uniform(0.3, 1.7, (30, 40, 3))
    counts = rng.poisson(rates * [1, 1, 0]).astype(float)
    counts[rng.random(counts.shape) < 0.05], rates[0, 0] = np.nan, 0
    return rates, counts


def test_bits_per_spike_equal_the_definition():
    rates, counts = spikes_and_rates()
    gain = stats.poisson.logpmf(counts, rates.clip(1e-9)) - stats.poisson.logpmf(
        counts, np.nanmean(counts, (0, 1))
    )
    assert metrics.bits_per_spike(rates, counts) == pytest.approx(
        np.nansum(gain) / np.nansum(counts) / np.log(2)
    )


def test_bits_per_spike_equal_nlb_tools():
    evaluation = pytest.importorskip("nlb_tools.evaluation")
    rates, counts = spikes_and_rates()
    assert metrics.bits_per_spike(rates, counts) == pytest.approx(
        evaluation.bits_per_spike(rates, counts), abs=1e-6
    )


def test_r_squared_equals_scikit_learn():
    rng = np.random.default_rng(0)
    true = rng.normal(size=(50, 3)) * [1, 10, 100] + 1000
    predicted = true + rng.normal(size=true.shape)
    assert metrics.r_squared(predicted, true) == pytest.approx(r2_score(true, predicted))


def ridge(features, targets, lags=(0,), pieces=1):
    fit = decoder.RidgeFit(lags)
    for rows in np.array_split(np.arange(len(features)), pieces):
        fit.add(features[rows], targets[rows], decoder.assign_folds_by_content(targets[rows]))
    return fit.solve()


@pytest.fixture
def regression():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(20, 6, 15)) + 50
    return features, features[..., :2] + rng.normal(size=(20, 6, 2))


def test_the_decoder_equals_cross_validated_scikit_learn(regression):
    features, targets = regression
    folds = np.repeat(decoder.assign_folds_by_content(targets), 6)
    x, y = features.reshape(120, -1), targets.reshape(120, -1)

    def fitted(rows, penalty):
        return Ridge(penalty * rows.sum() * x[rows].var(0).mean()).fit(x[rows], y[rows])

    def error(penalty):
        held = (folds == fold for fold in np.unique(folds))
        return sum(
            ((fitted(~rows, penalty).predict(x[rows]) - y[rows]) ** 2 / y.var(0)).sum() for rows in held
        )

    expected = fitted(folds >= 0, min(decoder.PENALTIES, key=error)).predict(x)
    np.testing.assert_allclose(
        ridge(features, targets, pieces=3)(features).reshape(120, -1), expected, rtol=1e-5
    )


def test_decoding_ignores_trial_order_and_rotations(regression):
    features, targets = regression
    expected = ridge(features, targets, [0, 2])(features)
    rotated = features[::-1] @ stats.ortho_group.rvs(15, random_state=0)
    np.testing.assert_allclose(ridge(rotated, targets[::-1], [0, 2])(rotated)[::-1], expected, rtol=1e-4)


def test_lags_stay_inside_their_trial():
    lagged = decoder.stack_lags(np.arange(8).reshape(2, 4, 1), [0, 2])
    assert lagged[1].tolist() == [[4, 4], [5, 4], [6, 4], [7, 5]]


def test_gaps_in_one_target_cost_the_others_nothing(regression):
    features, targets = regression
    gappy = targets.copy()
    gappy[:, 1:, 1] = np.nan
    folds = np.arange(20) % 5

    def decoded(values):
        fit = decoder.RidgeFit()
        fit.add(features, values, folds)
        return fit.solve()(features)

    alone = np.concatenate([decoded(gappy[..., [column]]) for column in range(2)], axis=-1)
    np.testing.assert_allclose(decoded(gappy), alone, rtol=1e-5)
