"""All that happens to one raw bin, as a pure function and as its graph. Streams and ONNX files both run it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lfads_suite.data.batch import Batch
from lfads_suite.data.cleaning import convert_to_counts
from lfads_suite.inference.adaptation import AdaptationState, Adapter
from lfads_suite.inference.limits import clip_behavior, hide_excessive_counts
from lfads_suite.inference.protocol import FilterState, InferenceModel
from lfads_suite.inference.quality import QualityMonitor, QualityState, find_dead_channels
from lfads_suite.ops.graph import Graph, TensorFunction, TracingError, trace_function


class BinState(NamedTuple):
    model: FilterState
    quality: QualityState
    adaptation: AdaptationState | tuple[()]


class StepGraph(NamedTuple):
    """The inputs of `graph` are the bin, its known inputs and the state. Its outputs end with the next state."""

    graph: Graph
    initial_state: np.ndarray  # [n] float64: the tensors of the state that a step changes, concatenated
    output_shapes: dict[str, tuple[int, ...]]  # by name, in the order of the graph's outputs
    trial_state_size: int  # the number of leading entries of the state that the start of a trial resets


class BinStep:
    """`model.step` for the session with index `session`, from a raw bin to outputs in the data's units."""

    @torch.no_grad()
    def __init__(self, model: InferenceModel, session: int, adapt: bool = False):
        self._model, self._monitor = model, QualityMonitor(model, session)
        self._adapter = Adapter(model, session) if adapt else None
        trained = model.layout.sessions[session]
        self._cleaning, self._session = trained.cleaning, torch.tensor([session])
        if adapt:  # the adapter applies the rule for artefacts to the mapped bin
            self._cleaning = self._cleaning.model_copy(update={"artifacts": None})
        self._is_held_in = ~torch.tensor(trained.heldout)
        self._input_mean = torch.tensor(model.layout.input_mean, dtype=torch.float32)
        self.example = torch.zeros(len(trained.heldout), dtype=torch.float32), self._input_mean  # one bin
        self._identity_map = torch.tensor([[1.0], [0.0], [0.0]]).expand(-1, len(trained.heldout))
        self._prepare: TensorFunction = self._prepare_bin
        self._assess: TensorFunction = self._assess_bin
        self._adapt: TensorFunction = self._adapt_bin
        self.initial_state = BinState(
            model.make_initial_state(session),
            self._monitor.make_initial_state(),
            self._adapter.make_initial_state() if self._adapter else (),
        )

    def reset_state(self, state: BinState) -> BinState:
        """Return the state at the start of a trial. With adaptation, only the model's part of `state` is reset."""
        return state._replace(model=self.initial_state.model) if self._adapter else self.initial_state

    @torch.no_grad()
    def __call__(self, state: BinState, neural: Tensor, inputs: Tensor) -> tuple[BinState, dict[str, Tensor]]:
        """Return the next state and the named outputs of one bin.

        Args:
            state: `initial_state`, or the result of the previous call.
            neural: float32 [channel], held-out channels included. A value that is not finite is missing.
            inputs: The float32 known inputs [layout.n_inputs]. The training mean replaces one that is not finite.
        """
        layout = self._model.layout
        values, counts, shown, inputs = self._prepare(neural, inputs)
        adaptation, rate_map = state.adaptation, self._identity_map
        if self._adapter:
            counts, shown, rate_map, *parts = self._adapt(counts, shown, *state.quality, *adaptation)
            adaptation = AdaptationState(*parts)
        batch = Batch.unscored(counts, shown, self._session, inputs if layout.n_inputs else None)
        model_state, series = self._model.step(state.model, batch)
        outputs = {name: tensor[0, 0] for name, tensor in series.items()}
        if self._adapter and adaptation:
            residual = ((counts - series["rates"]) * shown)[0, 0, : len(values)]
            adaptation = self._adapter.add_residual(adaptation, residual)
        rates, quality, *quality_state = self._assess(
            values, shown, series["rates"], rate_map, *state.quality
        )
        outputs |= {"rates": rates, "signal_quality": quality}
        if "behavior" in outputs:
            outputs["behavior"] = clip_behavior(outputs["behavior"], layout)
        return BinState(model_state, QualityState(*quality_state), adaptation), outputs

    def _prepare_bin(self, neural: Tensor, inputs: Tensor) -> list[Tensor]:
        """Return the values [channel] in the model's units, and a batch's `neural`, `shown` and `inputs`."""
        values = neural.where(self._is_held_in & (neural.abs() < torch.inf), torch.nan)
        padding = 0, self._model.layout.n_channels - len(values)
        cleaned = pad(self._cleaning.clean_bins(values), padding, value=torch.nan).view(1, 1, -1)
        is_shown = cleaned == cleaned
        batch = Batch.unscored(cleaned.where(is_shown, 0), is_shown.float(), self._session)
        batch = hide_excessive_counts(batch, self._cleaning)
        inputs = inputs.where(inputs.abs() < torch.inf, self._input_mean)[None, None]
        return [convert_to_counts(values, self._cleaning.count_unit), batch.neural, batch.shown, inputs]

    def _adapt_bin(self, neural: Tensor, shown: Tensor, *state: Tensor) -> list[Tensor]:
        """Return the mapped `neural` and `shown`, the rate map and the next `AdaptationState`.

        `state` is a `QualityState` followed by an `AdaptationState`. The rows of the rate map [3, channel] are the
        gain and the offset of the rates, and the measured bin minus the mapped one.
        """
        assert self._adapter
        count, channel_count = len(QualityState._fields), len(self._is_held_in)
        values = neural.where(shown > 0, torch.nan)[0, 0, :channel_count]
        values = values.where(~find_dead_channels(QualityState(*state[:count]), values), torch.nan)
        next_state, mapped, gain, offset = self._adapter.step(AdaptationState(*state[count:]), values)
        rate_map = torch.stack([gain, offset, (values - mapped).nan_to_num()]).float()
        mapped = pad(mapped.float(), (0, neural.shape[-1] - channel_count), value=torch.nan).view(1, 1, -1)
        return [mapped.nan_to_num(), (mapped == mapped).float(), rate_map, *next_state]

    def _assess_bin(
        self, values: Tensor, shown: Tensor, rates: Tensor, rate_map: Tensor, *state: Tensor
    ) -> list[Tensor]:
        """Return the session's rates in the data's units, the signal quality, and the next `QualityState`."""
        shown, rates = shown[0, 0, : len(values)], rates[0, 0, : len(values)]
        gain, offset, shift = rate_map  # with the shift, the monitor measures the error of the mapped bin
        next_state, quality = self._monitor.step(QualityState(*state), values, shown, rates + shift)
        return [(gain * rates + offset) * self._cleaning.count_unit, quality, *next_state]

    def wrap_parts(self, wrap: Callable[[TensorFunction], TensorFunction]) -> None:
        """Apply `wrap` to the parts before and after `model.step`, which can be traced even if it cannot."""
        self._prepare, self._adapt, self._assess = map(wrap, (self._prepare, self._adapt, self._assess))

    def trace(self, names: tuple[str, ...] | None = None) -> StepGraph:
        """Return the graph of a step, or raise a `TracingError`. `names` selects among the outputs.

        A tensor of the state that a step returns as the same object is a constant of the graph.
        """
        leaves, structure = tree_flatten(self.initial_state)
        next_state, outputs = self(self.initial_state, *self.example)
        shapes = {name: tuple(outputs[name].shape) for name in names or outputs if name in outputs}
        varying = _find_changed_leaves(leaves, tree_leaves(next_state))

        def run_flat_step(neural: Tensor, inputs: Tensor, flat_state: Tensor) -> list[Tensor]:
            current = list(leaves)
            for index, part in zip(
                varying, flat_state.split([leaves[i].numel() for i in varying]), strict=True
            ):
                current[index] = part.view(leaves[index].shape).to(leaves[index].dtype)
            state, outputs = self(tree_unflatten(current, structure), neural, inputs)
            following = tree_leaves(state)
            if not set(_find_changed_leaves(current, following)) <= set(varying):
                raise TracingError("a state that changes only in some steps")
            return [*(outputs[name] for name in shapes), _concatenate([following[i] for i in varying])]

        initial_state = _concatenate([leaves[index] for index in varying])
        graph = trace_function(run_flat_step, [*self.example, initial_state])
        reset_leaves = tree_leaves(self.reset_state(next_state))
        trial_state_size = sum(leaves[i].numel() for i in varying if reset_leaves[i] is leaves[i])
        return StepGraph(graph, initial_state.numpy(), shapes, trial_state_size)


def _find_changed_leaves(before: list, after: list) -> list[int]:
    if len(before) != len(after):
        raise TracingError("a state whose structure changes")
    changed = [index for index, (old, new) in enumerate(zip(before, after, strict=True)) if old is not new]
    for old, new in ((before[index], after[index]) for index in changed):
        if not (isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape):
            raise TracingError("a state that is not tensors of fixed shapes")
    return changed


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])
