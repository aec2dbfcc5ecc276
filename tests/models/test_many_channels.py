import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA, FactorAnalysis

from lfads_suite.estimators import factor_analysis as fa


def make_values(bin_count=400, channel_count=600):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(bin_count, 4)) * [3, 2, 1, 0.5] @ rng.normal(size=(4, channel_count))
    values = signal + rng.normal(size=signal.shape) * rng.uniform(1, 3, channel_count)
    return torch.from_numpy(values - values.mean(0))


def summarize(values, weights):
    return fa.summarize_bins(zip(values.split(150), weights.split(150), strict=True))


def test_many_channels_give_the_fits_of_scikit_learn_without_a_covariance():
    values = make_values()
    moments = summarize(values, torch.ones(400, 1).double())
    assert moments.covariance is None
    loading, _ = fa.fit_probabilistic_pca(moments, 4)
    cosines = (PCA(4, svd_solver="full").fit(values).components_ @ loading.numpy()).diagonal()
    np.testing.assert_allclose(np.abs(cosines), loading.norm(dim=0), rtol=1e-5)
    loading, noise = fa.fit_factor_analysis(moments, 4)
    expected = FactorAnalysis(4, tol=1e-6, svd_method="lapack").fit(values.numpy())
    np.testing.assert_allclose(loading @ loading.T + noise.diag(), expected.get_covariance(), atol=0.02)


@pytest.mark.parametrize("case", ["whole bins", "constant channel", "long gap", "many bins"])
def test_both_forms_hold_the_pairwise_covariance(case, monkeypatch):
    values, weights = make_values(), torch.ones(400, 600).double()
    weights[100:130] = 0
    if case == "constant channel":
        values[:, 7] = 0
    elif case == "long gap":
        weights[:200, 7] = 0
    elif case == "many bins":
        monkeypatch.setattr(fa, "MAX_ROWS_PER_CHANNEL", 0.4)
    covariance, rows = moments = summarize(values, weights)
    assert (rows is None) == (case in ("long gap", "many bins"))
    expected = (values * weights).T @ (values * weights) / (weights.T @ weights)
    actual = covariance if rows is None else rows.double().T @ rows.double() / len(rows)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)
    assert all(part.isfinite().all() for part in fa.fit_factor_analysis(moments, 4))
