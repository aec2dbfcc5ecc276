"""What tests/ops/test_triton.py runs in its worker processes, which must be able to import it."""

import os
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from support.gru_cases import evaluate

from lfads_suite.ops import backends
from lfads_suite.ops.kalman.inverse import invert


def start(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))


def unchecked(function, *arguments):
    """Without the self-check, which is slow under the interpreter and impossible without a card."""
    with (
        patch.object(backends, "_run_self_check", return_value=None),
        patch.object(backends, "_failures", {}),
    ):
        return function(*arguments)


def assert_nan_spreads(case, device):
    tensors = {name: tensor.to(device) for name, tensor in case.tensors().items()}
    tensors.get("drive", tensors.get("controller.drive"))[0, 1, ..., 0] = torch.nan
    actual, expected = case.run(tensors, "triton"), case.run(tensors, "reference")
    assert expected["states"][0].isnan().any() and not expected["states"][1].isnan().any()
    torch.testing.assert_close(actual, expected, equal_nan=True, atol=1e-2, rtol=0)


def run_with_skewed_gradients(case):
    from lfads_suite.ops.gru.gpu import loops

    encode_backward, generate_backward = loops.encode_backward, loops.generate_backward

    def encode(*arguments):
        encode_backward(*arguments)
        arguments[-1].mul_(1.02)

    def generate(*arguments):
        generate_backward(*arguments)
        arguments[-1].controller_initial.mul_(1.02)

    skewed = patch.multiple(loops, encode_backward=encode, generate_backward=generate)
    with skewed, patch.object(backends, "_failures", {}):
        evaluate(case, "triton")


def assert_inverse_matches(width):
    roots = torch.randn(3, width, 2 * width, dtype=torch.float64, requires_grad=True)
    weights = torch.randn(3, width, width, dtype=torch.float64)

    def results(function):
        inverses, log_dets = function(roots @ roots.mT)
        return inverses, log_dets, torch.autograd.grad((inverses * weights).sum() + log_dets.sum(), roots)

    expected = results(lambda matrices: (matrices.inverse(), matrices.logdet()))
    torch.testing.assert_close(results(lambda matrices: invert(matrices, "triton")), expected)


def compile_inverse(width, capability):
    return _compiled([lambda: invert(torch.eye(width, dtype=torch.float64)[None], "triton")], capability)


def compile_kernels(cases, capability):
    calls = [
        partial(evaluate, case, "triton", gradients=wanted) for case in cases for wanted in (True, False)
    ]
    return _compiled(calls, capability)


def _compiled(calls, capability):
    """Compiles, and does not run, what the calls would launch. Returns each binary's shared memory."""
    import triton
    from triton.backends.compiler import GPUTarget

    card = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one target for each device number
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(card)
    run, shared_bytes = triton.JITFunction.run, {}

    def compile_only(kernel, *arguments, **options):
        binary = run(kernel, *arguments, **options | {"warmup": True})
        assert binary.asm["cubin"] and f".target sm_{capability}" in binary.asm["ptx"]
        shared_bytes[binary.hash] = binary.metadata.shared

    with patch.object(triton.JITFunction, "run", compile_only):
        for call in calls:
            unchecked(call)
    return list(shared_bytes.values())
