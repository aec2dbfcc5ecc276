"""Cases for the GRU loops, and their comparison with the float64 reference on any back end and device."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lfads_suite.ops import gru


def _normal(*shape, scale=1.0):
    return scale * torch.randn(shape)


def _weight(*shape):
    return _normal(*shape, scale=shape[-2] ** -0.5)


@dataclass(frozen=True)
class EncodeCase:
    trials: int
    bins: int
    width: int
    ragged: bool = False
    clipped: bool = False
    frozen: tuple[str, ...] = ()

    def tensors(self):
        lengths = torch.full((self.trials,), self.bins)
        if self.ragged:
            lengths[1:] = torch.randint(1, self.bins, (self.trials - 1,))
        return {
            "drive": _normal(self.trials, self.bins, 2, 3 * self.width),
            "recurrent": _weight(2, self.width, 3 * self.width) / (4 if self.clipped else 1),
            "initial": _normal(2, self.width, scale=8 if self.clipped else 0.5),
            "lengths": lengths,
        }

    def run(self, tensors, backend):
        return {"states": gru.encode(**tensors, backend=backend)}


@dataclass(frozen=True)
class GenerateCase:
    trials: int
    bins: int
    width: int
    factors: int
    controller: int = 0
    inputs: int = 0
    known: bool = False
    dropout: bool = False
    clipped: bool = False
    frozen: tuple[str, ...] = ()
    scored: tuple[str, ...] = ("states", "factors", "posterior")
    context: int = 0

    def tensors(self):
        series, width, control = (self.trials, self.bins), self.width, self.controller
        tensors = {
            "initial": _normal(self.trials, width, scale=8 if self.clipped else 0.5),
            "recurrent": _weight(width, 3 * width) / (4 if self.clipped else 1),
            "bias": _normal(3 * width),
            "to_factors": _weight(width, self.factors),
        }
        if self.known:
            tensors["drive"] = _normal(*series, 3 * width)
        if self.dropout:
            tensors["dropout"] = (torch.rand(*series, width) > 0.3) / 0.7
        if control:
            tensors |= {
                "controller.drive": _normal(*series, self.context or 3 * control),
                "controller.initial": _normal(control, scale=8 if self.clipped else 0.5),
                "controller.recurrent": _weight(control, 3 * control) / (4 if self.clipped else 1),
                "controller.from_factors": _weight(self.factors, 3 * control),
                "controller.to_posterior": _weight(control, 2 * self.inputs) / 2,
                "controller.posterior_bias": _normal(2 * self.inputs, scale=0.5),
                "controller.to_generator": _weight(self.inputs, 3 * width),
                "controller.noise": _normal(*series, self.inputs),
            }
        if self.context:
            tensors["context.weight"] = _weight(self.context + 1, 3 * control)
        return tensors

    def run(self, tensors, backend):
        own = {name: tensor for name, tensor in tensors.items() if "." not in name}
        if self.controller:
            own["controller"] = gru.Controller(*(tensors[f"controller.{n}"] for n in gru.Controller._fields))
        if self.context:
            drive = gru.DenseDrive(tensors["controller.drive"], tensors["context.weight"])
            own["controller"] = own["controller"]._replace(drive=drive)
        outputs = gru.generate(**own, bins=self.bins, backend=backend)._asdict()
        return {name: outputs[name] for name in (*self.scored, "control") if outputs[name].numel()}


_WEIGHTS = (
    "recurrent",
    "bias",
    "to_factors",
    "controller.recurrent",
    "controller.to_generator",
    "controller.from_factors",
)
CASES = {
    "encode-single": EncodeCase(1, 1, 1),
    "encode-odd": EncodeCase(7, 5, 19),
    "encode-ragged": EncodeCase(19, 6, 33, ragged=True),
    "encode-clipped": EncodeCase(5, 4, 16, ragged=True, clipped=True),
    "encode-frozen": EncodeCase(3, 4, 100, frozen=("recurrent", "initial")),
    "generate-single": GenerateCase(1, 1, 1, 1, controller=1, inputs=1),
    "generate-alone": GenerateCase(5, 6, 21, 3),
    "generate-known": GenerateCase(9, 4, 70, 17, known=True, dropout=True, scored=("factors",)),
    "generate-controlled": GenerateCase(19, 5, 37, 5, controller=18, inputs=3, dropout=True),
    "generate-everything": GenerateCase(3, 4, 100, 40, controller=80, inputs=17, known=True, dropout=True),
    "generate-context": GenerateCase(5, 3, 9, 4, controller=7, inputs=2, context=21),
    "generate-clipped": GenerateCase(4, 4, 16, 4, controller=16, inputs=2, clipped=True),
    "generate-frozen": GenerateCase(2, 3, 9, 2, controller=5, inputs=2, frozen=_WEIGHTS, scored=("factors",)),
}
_CONSTANTS = ("lengths", "dropout", "controller.noise")


@contextmanager
def poisoned_memory():
    """Every `torch.empty` is filled with NaN, so a kernel that reads what it never wrote shows it."""
    was = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public setter imports the compiler
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was)


@contextmanager
def threads(count):
    was = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(was)


def evaluate(case, backend, device="cpu", dtype=torch.float32, gradients=True, seed=0):
    """The case's outputs and, under "d <name>", the gradients of a random weighting of them."""
    torch.manual_seed(seed)
    tensors = {n: t.to(device, dtype if t.is_floating_point() else None) for n, t in case.tensors().items()}
    leaves = {n: t.requires_grad_() for n, t in tensors.items() if n not in (*_CONSTANTS, *case.frozen)}
    with torch.set_grad_enabled(gradients):
        results = case.run(tensors, backend)
    if gradients:
        torch.manual_seed(seed + 1)
        loss = sum((output * _normal(*output.shape).to(output)).sum() for output in results.values())
        found = torch.autograd.grad(loss, list(leaves.values()))
        results |= {f"d {name}": gradient for name, gradient in zip(leaves, found, strict=True)}
    return {name: result.detach().cpu() for name, result in results.items()}


def assert_matches_reference(case, backend, device="cpu", tolerance=1e-5, gradients=True):
    """Each output and gradient is within `tolerance` of the float64 answer, relative to its largest entry."""
    expected = evaluate(case, "reference", dtype=torch.float64, gradients=gradients)
    with poisoned_memory():
        actual = evaluate(case, backend, device, gradients=gradients)
    assert actual.keys() == expected.keys()
    for name, answer in expected.items():
        assert actual[name].shape == answer.shape, name
        error = (actual[name] - answer).abs().max() / answer.abs().max().clamp(min=0.1)
        assert error <= tolerance, f"{name} is off by {error:.2g}"
