"""The Triton kernels: under the interpreter, compiled for cards that are not here, and on CUDA."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch
from support import triton_probes
from support.gru_cases import CASES, EncodeCase, GenerateCase, assert_matches_reference, evaluate

from lfads_suite.errors import UserError
from lfads_suite.ops import backends

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

SHARED_MEMORY_BYTES = {80: 163 * 1024, 90: 227 * 1024}
BENCHMARK_WIDTHS = {
    "small-encoder": EncodeCase(16, 30, 64, ragged=True),
    "maze-context": EncodeCase(100, 35, 80, ragged=True),
    "maze-encoder": EncodeCase(100, 35, 100),
    "wide-encoder": EncodeCase(200, 20, 128),
    "small-generator": GenerateCase(16, 30, 64, 8, controller=32, inputs=2, dropout=True),
    "maze-generator": GenerateCase(100, 35, 100, 40, controller=80, inputs=4, dropout=True),
    "wide-generator": GenerateCase(200, 20, 256, 64, controller=96, inputs=4, dropout=True),
}
MAX_WIDTH_BINS = {
    "widest-encoder": EncodeCase(2, 3, 512),
    "widest-generator": GenerateCase(2, 3, 512, 300, 260, 130),
}
CUDA_CASES = CASES | BENCHMARK_WIDTHS | MAX_WIDTH_BINS
SMALL = [EncodeCase(2, 3, 5), GenerateCase(2, 3, 7, 3, controller=5, inputs=2)]
each_loop = pytest.mark.parametrize("case", SMALL, ids=["encode", "generate"])


def worker(interpret):
    """Triton chooses between interpreting and compiling on import, so each gets a fresh process."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, triton_probes.start, (interpret,)) as pool:
        yield lambda function, *arguments, **options: pool.submit(function, *arguments, **options).result()


@pytest.fixture(scope="module")
def interpreted():
    if torch.cuda.is_available():
        pytest.skip("the same cases run on CUDA")
    yield from worker(interpret=True)


@pytest.fixture(scope="module")
def compiling():
    yield from worker(interpret=False)


@pytest.mark.parametrize("name", CASES)
def test_triton_interpreter_matches_reference(interpreted, name):
    case = replace(CASES[name], trials=min(CASES[name].trials, 2), bins=min(CASES[name].bins, 3))
    interpreted(triton_probes.unchecked, assert_matches_reference, case, "triton")


@each_loop
def test_triton_interpreter_passes_the_self_check_and_runs_without_gradients(interpreted, case):
    interpreted(assert_matches_reference, case, "triton", gradients=False)


@each_loop
def test_triton_interpreter_spreads_nan_like_the_reference(interpreted, case):
    interpreted(triton_probes.unchecked, triton_probes.assert_nan_spreads, case, "cpu")


@each_loop
def test_triton_self_check_finds_a_gradient_that_is_two_percent_off(interpreted, case):
    with pytest.raises(UserError, match="the gradient of .* differs from the reference"):
        interpreted(triton_probes.run_with_skewed_gradients, case)


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if "small" in n else pytest.mark.compile) for n in BENCHMARK_WIDTHS]
)
def test_triton_kernels_compile_within_shared_memory(compiling, name, capability):
    shared_bytes = compiling(triton_probes.compile_kernels, [BENCHMARK_WIDTHS[name]], capability)
    assert len(shared_bytes) == 2
    assert max(shared_bytes) <= SHARED_MEMORY_BYTES[capability]


@pytest.mark.parametrize("width", [1, 3, 16, 19])
def test_triton_inverse_in_the_interpreter(interpreted, width):
    interpreted(triton_probes.assert_inverse_matches, width)


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
@pytest.mark.parametrize("width", [16, pytest.param(64, marks=pytest.mark.compile)])
def test_triton_inverse_compiles_within_shared_memory(compiling, width, capability):
    (shared_bytes,) = compiling(triton_probes.compile_inverse, width, capability)
    assert shared_bytes <= SHARED_MEMORY_BYTES[capability]


def test_triton_compiles_once_whatever_the_batch_bins_and_options(compiling):
    encoder, generator = BENCHMARK_WIDTHS["small-encoder"], BENCHMARK_WIDTHS["small-generator"]
    cases = [
        encoder,
        replace(encoder, trials=1, bins=1, ragged=False),
        generator,
        replace(generator, trials=1, bins=1, known=True),
        replace(generator, trials=3, bins=16, dropout=False, scored=("factors",)),
    ]
    assert len(compiling(triton_probes.compile_kernels, cases, 90)) == 4


@pytest.fixture
def as_if_on_cuda(monkeypatch):
    monkeypatch.setattr(backends, "_get_native_backend", lambda like: "triton")
    monkeypatch.setattr(backends, "_failures", {})


def no_compiler(*arguments):
    raise RuntimeError("no C compiler")


@each_loop
@pytest.mark.parametrize(
    ("launch", "width", "reason"),
    [
        (no_compiler, 6, "no C compiler"),
        (lambda *arguments: None, 6, "differs from the reference"),
        (no_compiler, 513, "widths up to 512"),
    ],
    ids=["fails", "disagrees", "too wide"],
)
def test_triton_is_dropped_by_auto_and_raises_if_named(
    as_if_on_cuda, monkeypatch, caplog, case, launch, width, reason
):
    monkeypatch.setattr("lfads_suite.ops.gru.gpu.loops._launch", launch)
    case = replace(case, width=width)
    for _ in range(2):
        assert_matches_reference(case, "auto")
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert reason in warning
    with pytest.raises(UserError, match=f"{reason}.*backend=auto"):
        evaluate(case, "triton")


def test_triton_refuses_float64():
    with pytest.raises(UserError, match="float64"):
        evaluate(SMALL[0], "triton", dtype=torch.float64)


@each_loop
def test_triton_self_check_leaves_the_random_state_alone(as_if_on_cuda, monkeypatch, case):
    monkeypatch.setattr("lfads_suite.ops.gru.gpu.loops._launch", lambda *arguments: torch.rand(1))
    tensors, before = case.tensors(), torch.get_rng_state()
    case.run(tensors, "auto")
    assert torch.equal(torch.get_rng_state(), before)


@each_loop
def test_loops_stay_in_float32_under_autocast(case):
    halved = {name: t.bfloat16() if t.is_floating_point() else t for name, t in case.tensors().items()}
    expected = case.run(
        {n: t.float() if t.is_floating_point() else t for n, t in halved.items()}, "reference"
    )
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(case.run(halved, "reference"), expected)


@pytest.fixture
def exact_products():
    was = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    yield
    torch.set_float32_matmul_precision(was)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CUDA_CASES)
def test_triton_on_cuda_matches_reference_and_repeats(exact_products, name):
    case = CUDA_CASES[name]
    assert_matches_reference(case, "triton", "cuda", tolerance=5e-5)
    assert_matches_reference(case, "triton", "cuda", tolerance=5e-5, gradients=False)
    torch.testing.assert_close(*(evaluate(case, "triton", "cuda") for _ in range(2)), rtol=0, atol=0)


@pytest.mark.gpu
@each_loop
def test_triton_on_cuda_spreads_nan_like_the_reference(case):
    triton_probes.assert_nan_spreads(case, "cuda")


@pytest.mark.gpu
@each_loop
def test_triton_on_cuda_replays_in_a_graph_with_new_inputs(case):
    tensors = {name: tensor.cuda() for name, tensor in case.tensors().items()}

    def step():
        weights = tensors["recurrent"].detach().requires_grad_()
        states = case.run(tensors | {"recurrent": weights}, "triton")["states"]
        return states.detach(), *torch.autograd.grad(states.square().sum(), weights)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for name, fresh in case.tensors().items():
        tensors[name].copy_(fresh)
    graph.replay()
    torch.testing.assert_close(replayed, step())
