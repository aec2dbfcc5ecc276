import numpy as np
import pytest
import torch

from lfads_suite.ops import kalman
from lfads_suite.ops.kalman import fused, reference, system
from lfads_suite.ops.kalman.scan import Scan

FUNCTIONS = ["filter", "smooth", "filter_means", "both_means"]


def problem(trials=3, bins=7, state=3, channels=4, gaps="bins", seed=0, device="cpu"):
    """Leaves for `assemble`, and the mask. Two trials have the same gaps, and the last has no data."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    leaves = {
        "transition": 0.9 * torch.linalg.qr(normal(state, state)).Q,
        "process": normal(state, state) / state**0.5,
        "mean": normal(state),
        "initial": normal(state, state),
        "emission": normal(channels, state),
        "noise": normal(channels) if gaps == "channels" else normal(channels, channels),
        "observations": normal(trials, bins, channels),
        "drive": normal(trials, bins, state),
    }
    observed = None
    if gaps == "one":
        observed = torch.ones(trials, bins, dtype=torch.bool)
        observed[0, bins // 2 : bins // 2 + 3] = False
    elif gaps:
        observed = normal(*(trials, bins, channels)[: 3 if gaps == "channels" else 2]) > -0.5
        observed[1:2], observed[-1] = observed[0].clone(), False
    leaves = {name: leaf.to(device).requires_grad_() for name, leaf in leaves.items()}
    return leaves, observed if observed is None else observed.to(device)


def definite(root):
    if root.ndim == 1:
        return root.square() + 0.1
    return root @ root.T + 0.1 * torch.eye(len(root), dtype=root.dtype, device=root.device)


def assemble(leaves, observed):
    dynamics = kalman.Dynamics(
        leaves["transition"], definite(leaves["process"]), leaves["mean"], definite(leaves["initial"])
    )
    evidence = kalman.observe(leaves["emission"], definite(leaves["noise"]), leaves["observations"], observed)
    return dynamics, evidence, leaves["drive"]


def per_trial(result):
    if isinstance(result, torch.Tensor):
        return [result]
    if len(result) == 2:
        return list(result)
    return [result.means, *(part[result.pattern] for part in result[1:-2]), result.log_likelihood]


def outputs_and_gradients(loops, name, leaves, observed):
    return outputs_and_gradients_of(loops, name, leaves, *assemble(leaves, observed))


def outputs_and_gradients_of(loops, name, leaves, dynamics, evidence, drive):
    outputs = per_trial(getattr(loops, name)(dynamics, evidence, system.make_offsets(dynamics, drive, drive)))
    loss = sum((part.flatten() * torch.arange(part.numel()).to(part).cos()).sum() for part in outputs)
    return outputs, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)


def condition(leaves, observed, trial, last):
    """The joint Gaussian of all states given the bins up to `last`, and those bins' log-density."""
    values = {name: leaf.detach().numpy() for name, leaf in leaves.items()}
    process, initial, noise = (
        definite(leaves[name]).detach().numpy() for name in ("process", "initial", "noise")
    )
    _, bins, state = values["drive"].shape
    mixing = np.linalg.inv(np.eye(bins * state) - np.kron(np.eye(bins, k=-1), values["transition"]))
    mean = mixing @ np.concatenate([values["mean"], values["drive"][trial, :-1].ravel()])
    first = np.diag(np.arange(bins) == 0)
    covariance = mixing @ (np.kron(first, initial) + np.kron(np.eye(bins) - first, process)) @ mixing.T
    used = np.ones(values["observations"].shape[1:], bool)
    if observed is not None:
        used &= observed[trial].numpy().reshape(bins, -1)
    used[max(last + 1, 0) :] = False
    used = used.ravel()
    emission = np.kron(np.eye(bins), values["emission"])[used]
    noise = np.kron(np.eye(bins), noise if noise.ndim == 2 else np.diag(noise))[used][:, used]
    total = emission @ covariance @ emission.T + noise
    error = values["observations"][trial].ravel()[used] - emission @ mean
    gain = np.linalg.solve(total, emission @ covariance).T
    density = -(error @ np.linalg.solve(total, error) + np.linalg.slogdet(2 * np.pi * total)[1]) / 2
    posterior = (covariance - gain @ emission @ covariance).reshape(bins, state, bins, state)
    return (mean + gain @ error).reshape(bins, state), posterior, density


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize(("gaps", "horizon"), [(None, 5), ("bins", 2), ("channels", 10**9)])
@torch.no_grad()
def test_matches_the_joint_gaussian(gaps, horizon, backend):
    leaves, observed = problem(gaps=gaps)
    dynamics, evidence, drive = assemble(leaves, observed)
    filtered = kalman.filter(dynamics, evidence, drive, backend)
    smoothed = kalman.smooth(dynamics, evidence, drive, backend)
    predicted = kalman.predict_means(dynamics, filtered.means, horizon, drive)
    spread = kalman.predict_covariances(dynamics, filtered.covariances, horizon)

    def close(ours, exact):
        np.testing.assert_allclose(ours, exact, atol=1e-9)

    for trial in range(3):
        means, covariance, density = condition(leaves, observed, trial, 6)
        close(smoothed.means[trial], means)
        close([smoothed.log_likelihood[trial], filtered.log_likelihood[trial]], density)
        for t in range(7):
            close(smoothed.covariances[smoothed.pattern[trial], t], covariance[t, :, t])
            if t < 6:
                close(smoothed.lag_covariances[smoothed.pattern[trial], t], covariance[t + 1, :, t])
            for last, ours, table in (
                (t, filtered.means, filtered.covariances),
                (t - horizon, predicted, spread),
            ):
                mean, causal, _ = condition(leaves, observed, trial, last)
                close(ours[trial, t], mean[t])
                close(table[filtered.pattern[trial], t], causal[t, :, t])


def test_matches_dynamax():
    inference = pytest.importorskip("dynamax.linear_gaussian_ssm.inference")
    import jax

    leaves, _ = problem(trials=1, bins=30, gaps=None)
    with torch.no_grad():
        dynamics, evidence, drive = assemble(leaves, None)
        ours = kalman.smooth(dynamics, evidence, drive, "reference")
    transition, process, mean, initial, emission, noise, observations, inputs = (
        part.detach().numpy()
        for part in (*dynamics, leaves["emission"], definite(leaves["noise"]), leaves["observations"], drive)
    )
    inputs = np.roll(inputs, 1, axis=1)  # there, an input acts on its own bin
    with jax.enable_x64():
        parameters = inference.make_lgssm_params(
            mean, initial, transition, process, emission, noise, None, np.eye(3), None, np.zeros((4, 3))
        )
        theirs = jax.device_get(jax.jit(inference.lgssm_smoother)(parameters, observations[0], inputs[0]))
    means = ours.means[0].numpy()
    np.testing.assert_allclose(ours.log_likelihood[0], theirs.marginal_loglik, rtol=1e-6)
    np.testing.assert_allclose(means, theirs.smoothed_means, atol=1e-6)
    np.testing.assert_allclose(ours.covariances[0], theirs.smoothed_covariances, atol=1e-6)
    second_moments = ours.lag_covariances[0].mT.numpy() + means[:-1, :, None] * means[1:, None]
    np.testing.assert_allclose(second_moments, theirs.smoothed_cross_covariances, atol=1e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("trials", "bins", "state", "gaps"),
    [(1, 1, 1, None), (2, 2, 8, "channels"), (5, 11, 9, "bins"), (4, 6, 17, "channels"), (11, 140, 3, "one")],
)
def test_fast_paths_match_the_reference_and_its_gradients(name, trials, bins, state, gaps, monkeypatch):
    new = fused._Solver._new
    monkeypatch.setattr(fused._Solver, "_new", lambda *args: np.full_like(new(*args), np.nan))
    leaves, observed = problem(trials, bins, state, gaps=gaps)
    expected = outputs_and_gradients(reference, name, leaves, observed)
    for loops in (fused, Scan()):
        actual = outputs_and_gradients(loops, name, leaves, observed)
        torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("gaps", [None, "bins"])
def test_trials_may_share_a_precision_that_varies_in_time(name, gaps):
    leaves, observed = problem(gaps=gaps)

    def run(loops, trials):
        dynamics, evidence, drive = assemble(leaves, observed)
        varying = evidence.precision * torch.linspace(1, 2, 7)[:, None, None].expand(trials, -1, -1, -1)
        return outputs_and_gradients_of(
            loops, name, leaves, dynamics, evidence._replace(precision=varying), drive
        )

    for loops in (fused, Scan(), reference):
        torch.testing.assert_close(run(loops, 1), run(reference, 3))


@pytest.mark.parametrize("horizon", [1, 2, 5, 9])
@torch.no_grad()
def test_covariances_are_predicted_alike_in_chunks(horizon, monkeypatch):
    dynamics, evidence, _ = assemble(*problem())
    filtered = kalman.filter(dynamics, evidence).covariances
    whole = kalman.predict_covariances(dynamics, filtered, horizon)
    monkeypatch.setattr(kalman, "_COVARIANCE_CHUNK_BINS", 2)
    torch.testing.assert_close(kalman.predict_covariances(dynamics, filtered, horizon), whole)


def test_covariances_are_shared_and_settle():
    dynamics, evidence, _ = assemble(*problem(trials=6, bins=2000, gaps="one"))
    slots = fused._Solver(dynamics, evidence).problem.slots
    assert len(slots) == 2
    assert max(len(set(row)) for row in slots) < 200


def test_gradients_are_exact_when_the_filter_starts_at_its_steady_state():
    leaves, _ = problem(trials=2, bins=60, gaps=None)
    with torch.no_grad():
        dynamics, evidence, _ = assemble(leaves, None)
        steady = kalman.predict_covariances(dynamics, kalman.filter(dynamics, evidence).covariances, 1)[0, -1]
        leaves["initial"].copy_(torch.linalg.cholesky(steady - 0.1 * torch.eye(3)))
    results = [outputs_and_gradients(loops, "filter", leaves, None) for loops in (fused, reference)]
    torch.testing.assert_close(*results)


def test_threads_do_not_change_the_result(monkeypatch):
    monkeypatch.setattr(fused, "_MIN_THREADED_WORK", 0)
    leaves, observed = problem(trials=5, bins=20)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(outputs_and_gradients(fused, "filter", leaves, observed))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("gaps", ["bins", "channels"])
@pytest.mark.parametrize("filler", [0.0, 1e6, torch.nan])
def test_unobserved_values_change_nothing(gaps, filler):
    leaves, observed = problem(gaps=gaps)
    expected = outputs_and_gradients(fused, "filter", leaves, observed)
    with torch.no_grad():
        leaves["observations"][~observed] = filler
    torch.testing.assert_close(outputs_and_gradients(fused, "filter", leaves, observed), expected)


@torch.no_grad()
def test_float32_covariances_survive_a_constant_and_a_duplicated_channel():
    leaves, observed = problem(trials=3, bins=1000, state=6, channels=73)
    emission, observations = leaves["emission"], leaves["observations"]
    emission[0], observations[..., 0] = 0.0, 0.0
    emission[1], observations[..., 1] = emission[2], observations[..., 2]
    noise = observations.flatten(0, 1).T.cov() + 1e-5 * torch.eye(73)
    dynamics = assemble(leaves, observed)[0]
    exact = kalman.smooth(
        dynamics, kalman.observe(emission, noise, observations, observed), None, "reference"
    )
    single = kalman.Dynamics(*(part.float() for part in dynamics))
    evidence = kalman.observe(emission.float(), noise.float(), observations.float(), observed)
    smoothed = kalman.smooth(single, evidence)
    for covariances in (smoothed.covariances, kalman.filter(single, evidence).covariances):
        assert covariances.dtype == torch.float32
        assert torch.equal(covariances, covariances.mT)
        assert torch.linalg.eigvalsh(covariances).min() > 0
    torch.testing.assert_close(
        per_trial(smoothed)[:3], per_trial(exact)[:3], check_dtype=False, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("chunk_bins", [1, 3])
@torch.no_grad()
def test_chunks_equal_the_batch_filter(chunk_bins, backend):
    dynamics, evidence, drive = assemble(*problem())
    expected = per_trial(kalman.filter(dynamics, evidence, drive))
    for trial in range(3):
        state = dynamics
        for start in range(0, 7, chunk_bins):
            index = slice(trial, trial + 1), slice(start, start + chunk_bins)
            chunk = kalman.Evidence(evidence.information[index], evidence.precision, evidence.observed[index])
            state, *moments = kalman.filter_chunk(state, chunk, drive[index], 0, backend, torch.float64)
            torch.testing.assert_close(moments, [part[index] for part in expected[:2]], rtol=0, atol=1e-10)


@pytest.mark.parametrize("gaps", [None, "channels"])
def test_the_scan_reads_nothing_back(gaps):
    """Meta tensors have no values, so a host read or a shape that depends on the data would raise."""
    leaves, observed = problem(bins=3, gaps=gaps, device="meta")
    _, gradients = outputs_and_gradients(Scan(), "both_means", leaves, observed)
    assert [gradient.shape for gradient in gradients] == [leaf.shape for leaf in leaves.values()]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("state", "gaps"), [(1, None), (16, "bins"), (19, "channels")])
def test_cuda_matches_the_reference(name, state, gaps):
    expected = outputs_and_gradients(reference, name, *problem(4, 37, state, gaps=gaps))
    actual = outputs_and_gradients(Scan("triton"), name, *problem(4, 37, state, gaps=gaps, device="cuda"))
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [kalman.filter_means, kalman.smooth_means])
def test_cuda_graph_replays_with_other_gaps(function):
    leaves, observed = problem(4, 37, 16, gaps="channels", device="cuda")

    def gradients():
        return torch.autograd.grad(
            function(*assemble(leaves, observed)).square().sum(), list(leaves.values())
        )

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradients()
    with torch.cuda.graph(graph, stream=side):
        replayed = gradients()
    observed.logical_not_()
    graph.replay()
    torch.testing.assert_close(replayed, gradients())
