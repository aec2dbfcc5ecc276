import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support.gru_cases import CASES, EncodeCase, GenerateCase, assert_matches_reference, evaluate, threads

from lfads_suite.ops import gru
from lfads_suite.ops.gru import reference


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(name, count, gradients):
    with threads(count):
        assert_matches_reference(CASES[name], "numba", gradients=gradients)


@pytest.mark.parametrize("seed", range(20))
def test_matches_reference_at_random_sizes(seed):
    torch.manual_seed(seed)
    trials, bins, *widths = (int(torch.randint(2, most, ())) for most in (60, 14, 140, 70, 90, 20))
    with threads(1 + seed % 4):
        assert_matches_reference(EncodeCase(trials, bins, widths[0], ragged=True), "numba")
        assert_matches_reference(
            GenerateCase(trials, bins, *widths, seed % 2, seed % 3, context=seed % 5 * 13), "numba"
        )


class FinalCase(EncodeCase):
    def run(self, tensors, backend):
        if backend == "numba":
            return {"final": gru.encode(**tensors, backend=backend, final_only=True)}
        states = reference.encode(**tensors)
        return {"final": torch.stack([states[:, -1, 0], states[:, 0, 1]], dim=1)}


@pytest.mark.parametrize("gradients", [True, False])
def test_final_states_alone(gradients):
    assert_matches_reference(FinalCase(9, 6, 21, ragged=True), "numba", gradients=gradients)


@dataclass(frozen=True)
class SparseCase(EncodeCase):
    inputs: int = 1
    density: float = 0.1

    def tensors(self):
        x = torch.randn(self.trials, self.bins, self.inputs)
        tensors = {name: tensor for name, tensor in super().tensors().items() if name != "drive"}
        table = torch.randn(self.inputs + self.bins, 2, 3 * self.width) / 3
        return tensors | {"x": x * (torch.rand_like(x) < self.density), "table": table}

    def run(self, tensors, backend):
        rest = {name: tensor for name, tensor in tensors.items() if name not in gru.SparseDrive._fields}
        return super().run(rest | {"drive": gru.SparseDrive(tensors["x"], tensors["table"])}, backend)


@pytest.mark.parametrize("seed", range(12))
def test_a_sparse_drive_matches_reference(seed):
    torch.manual_seed(seed)
    trials, bins, width, inputs = (int(torch.randint(2, most, ())) for most in (70, 14, 50, 200))
    frozen = ("x", "recurrent") if seed == 5 else ("x",)
    case = SparseCase(trials, bins, width, True, frozen=frozen, inputs=inputs, density=(0, 0.1, 1)[seed % 3])
    with threads(1 + seed % 4):
        assert_matches_reference(case, "numba", gradients=seed != 4)


@pytest.mark.parametrize("name", ["encode-clipped", "generate-clipped"])
def test_the_clipped_cases_reach_the_clip(name):
    assert (evaluate(CASES[name], "numba")["states"].abs() == reference.STATE_CLIP).any()


def per_trial(name):
    return name in ("drive", "lengths", "dropout", "controller.drive", "controller.noise")


@pytest.mark.parametrize("name", ["encode-ragged", "generate-controlled"])
def test_a_trial_does_not_depend_on_its_batch(name):
    torch.manual_seed(0)
    case, tensors = CASES[name], CASES[name].tensors()
    own = {n for n in tensors if per_trial(n) or (n == "initial" and isinstance(case, GenerateCase))}
    with threads(2):
        together = case.run(tensors, "numba")
    for trial in range(case.trials):
        alone = case.run({n: t[trial : trial + 1] if n in own else t for n, t in tensors.items()}, "numba")
        tolerance = 0 if isinstance(case, EncodeCase) else 3e-6  # torch computes the first factors
        for output in alone:
            torch.testing.assert_close(alone[output][0], together[output][trial], rtol=0, atol=tolerance)


@pytest.mark.parametrize("gate", range(3))
def test_nan_reaches_its_own_trial_only(gate):
    torch.manual_seed(0)
    tensors = EncodeCase(4, 5, 6).tensors()
    drive = tensors["drive"]
    drive[2, 1, 0, 6 * gate] = torch.nan
    drive.requires_grad_()
    states = gru.encode(**tensors, backend="numba")
    assert torch.equal(states.isnan(), reference.encode(**tensors).isnan())
    (gradient,) = torch.autograd.grad(states.sum(), drive)
    assert gradient.isnan().flatten(1).any(1).tolist() == [False, False, True, False]


def test_values_in_padding_change_nothing():
    torch.manual_seed(0)
    tensors = EncodeCase(5, 6, 7, ragged=True).tensors()
    padding = (torch.arange(6) >= tensors["lengths"][:, None])[..., None, None]
    recurrent, results = tensors["recurrent"].requires_grad_(), []
    for drive in (tensors["drive"], tensors["drive"].masked_fill(padding, torch.nan)):
        states = gru.encode(**tensors | {"drive": drive}, backend="numba")
        results.append((states, *torch.autograd.grad(states.square().sum(), recurrent)))
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


def test_activations_over_their_whole_range():
    tiny, huge = torch.logspace(-30, 0, 500), torch.tensor([50, 88.5, 100, 1e30, torch.inf])
    values = torch.cat([torch.linspace(0, 20, 5000), tiny, huge])
    values = torch.cat([values, -values])

    def one_step(update, candidate, state):
        drive = torch.stack([update, torch.zeros_like(update), candidate], dim=-1)[:, None]
        initial = torch.full((len(values), 1), state)
        weights = torch.zeros(1, 3), torch.zeros(3), torch.ones(1, 1)
        return gru.generate(initial, *weights, 1, drive, backend="numba").states.flatten().double()

    sigmoid = one_step(values, torch.zeros_like(values), 1.0)
    tanh = one_step(torch.full_like(values, -torch.inf), values, 0.0)
    torch.testing.assert_close(sigmoid, values.double().sigmoid(), rtol=1e-6, atol=1e-37)
    torch.testing.assert_close(tanh, values.double().tanh(), rtol=1e-6, atol=0)


def test_autocast_leaves_the_loops_in_float32():
    with torch.autocast("cpu", torch.bfloat16):
        mixed = evaluate(CASES["generate-controlled"], "numba", gradients=False)
    plain = evaluate(CASES["generate-controlled"], "numba", gradients=False)
    torch.testing.assert_close(mixed, plain, rtol=0.05, atol=0.05)


def test_a_wrong_shape_never_reaches_a_kernel():
    for case in (
        CASES["encode-odd"],
        SparseCase(3, 4, 5, inputs=6),
        CASES["generate-everything"],
        CASES["generate-context"],
    ):
        tensors = case.tensors()
        for name, tensor in tensors.items():
            with pytest.raises(ValueError, match="needs a tensor of shape"):
                case.run(tensors | {name: tensor[..., :-1]}, "numba")


@pytest.mark.slow
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma", ""])
def test_narrower_vectors(features, tmp_path):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this CPU runs narrower vectors anyway")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("gru_cpu", "dense", "masks")]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *files], env=os.environ | target, check=True)
