"""Closed-loop inference: one bin in, that bin's estimates out, in constant memory."""

import logging

import numpy as np
import torch
from numpy.typing import ArrayLike

from lfads_suite.data.bins import BinChecker
from lfads_suite.data.cleaning import convert_to_counts
from lfads_suite.inference.bin_step import BinStep, StepGraph
from lfads_suite.inference.limits import check_input_support
from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.inference.provenance import warn_if_untrusted
from lfads_suite.inference.results import Inference
from lfads_suite.ops.graph import TracingError
from lfads_suite.ops.torch_state import float32_by_default

log = logging.getLogger(__name__)


class Stream:
    """Checks each bin, and holds the state between steps. See `LatentModel.stream`."""

    def __init__(self, model: InferenceModel, session: str | None, check_units: bool, adapt: bool):
        model = model.select_session(session)
        warn_if_untrusted(model)
        index = model.layout.find_session(session)
        self._likelihood = model.likelihood
        self._checker = BinChecker(model.layout, index, check_units, adapt)
        self._cleaning = model.layout.sessions[index].cleaning
        self._runner: GraphRunner | TorchRunner
        with float32_by_default():
            step = BinStep(model, index, adapt)
            try:
                self._runner = GraphRunner(step.trace())
            except TracingError as error:
                log.debug("The stream runs in torch, since the model's step uses %s.", error)
                self._runner = TorchRunner(step)

    @property
    def is_traced(self) -> bool:
        """Whether the step runs as a graph, which is many times faster than in torch."""
        return isinstance(self._runner, GraphRunner)

    def reset(self) -> None:
        """Reset the model's state, as at the start of a trial. An adaptive stream keeps what it has learned."""
        self._runner.reset()

    def step(self, neural: ArrayLike | None = None, inputs: ArrayLike | None = None) -> Inference:
        """Advance by one bin, and return its estimates and its `signal_quality`.

        Args:
            neural: The bin, [channel], with NaN for missing channels. None is a dropped bin.
            inputs: The bin's known inputs, if the model was trained with some.
        """
        values, external_inputs = self._checker.check_neural(neural), self._checker.check_inputs(inputs)
        check_input_support(
            self._likelihood, convert_to_counts(values, self._cleaning.count_unit), self._cleaning
        )
        arrays = self._runner.run_step(values, external_inputs)
        return Inference.of(arrays, signal_quality=float(arrays.pop("signal_quality")))


class GraphRunner:
    """Runs a traced step in the interpreter, whose memory holds the state."""

    def __init__(self, step: StepGraph):
        from lfads_suite.ops.graph.interpreter import Interpreter  # Numba is slow to import

        self._interpreter = Interpreter(step.graph)
        self._state = self._interpreter.memory[self._interpreter.inputs[-1]]
        self._trial_state = step.initial_state[: step.trial_state_size]
        self._outputs = list(zip(step.output_shapes.items(), self._interpreter.outputs[:-1], strict=True))
        self._interpreter.run()  # loads the kernel, so that the first step is no slower than the others
        self._state[:] = step.initial_state

    def reset(self) -> None:
        self._state[: len(self._trial_state)] = self._trial_state

    def run_step(self, neural: np.ndarray, inputs: np.ndarray) -> dict[str, np.ndarray]:
        interpreter = self._interpreter
        memory, (neural_slice, inputs_slice, state_slice) = interpreter.memory, interpreter.inputs
        memory[neural_slice], memory[inputs_slice] = neural, inputs
        interpreter.run()
        arrays = {
            name: memory[part].astype(np.float32).reshape(shape) for (name, shape), part in self._outputs
        }
        memory[state_slice] = memory[interpreter.outputs[-1]]
        return arrays


class TorchRunner:
    """Runs `model.step` in torch, and only the parts around it in the interpreter."""

    def __init__(self, step: BinStep):
        from lfads_suite.ops.graph.interpreter import InterpretedFunction

        step.wrap_parts(InterpretedFunction)
        step(step.initial_state, *step.example)  # traces those parts
        self._step, self._state = step, step.initial_state

    def reset(self) -> None:
        self._state = self._step.reset_state(self._state)

    def run_step(self, neural: np.ndarray, inputs: np.ndarray) -> dict[str, np.ndarray]:
        with torch.inference_mode():
            self._state, outputs = self._step(self._state, torch.from_numpy(neural), torch.from_numpy(inputs))
        # The copies keep a caller's changes out of the state.
        return {name: tensor.numpy().copy() for name, tensor in outputs.items()}
