"""One step of a stream as an ONNX model. It needs the `onnx` extra. docs/streaming.md describes the interface."""

import json

import onnx
from onnx import TensorProto, helper

from lfads_suite.errors import UserError
from lfads_suite.inference.bin_step import BinStep
from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.inference.provenance import get_output_metadata
from lfads_suite.metadata import __version__
from lfads_suite.ops.graph import TracingError
from lfads_suite.ops.graph.onnx_writer import OPSET, OnnxWriter
from lfads_suite.ops.torch_state import float32_by_default

OUTPUT_NAMES = ("rates", "factors", "behavior", "signal_quality")


def make_onnx_model(
    model: InferenceModel, session: str | None = None, adapt: bool = False
) -> onnx.ModelProto:
    """Return one step of `model`, which is on the CPU, for the training session named `session`.

    `adapt` is as for `LatentModel.stream`.
    Raises a `UserError` if the model has no filter mode, or if its step is not a static graph.
    """
    model.check_mode("filter")
    layout, index = model.layout, model.layout.find_session(session)
    try:
        with float32_by_default():
            graph, initial_state, output_shapes, trial_state_size = BinStep(model, index, adapt).trace(
                OUTPUT_NAMES
            )
    except TracingError as error:
        raise UserError(
            f"This model cannot be exported to ONNX: its step uses {error}, which a static graph cannot represent. "
            "Use model.stream(), or train model=lfads with model.causal=true, model=dfine or model=kalman."
        ) from error

    # The state is its offset from the initial one, with each entry as a sum of two float32 values, which keeps 48 bits.
    writer, state_size = OnnxWriter(), len(initial_state)
    add, cast = writer.add, writer.cast
    offset = add("ReduceSum", add("Reshape", cast("state"), [state_size, 2]), [1], keepdims=0)
    inputs = cast("inputs") if layout.n_inputs else ""
    *outputs, state = writer.add_graph(graph, [cast("neural"), inputs, add("Add", offset, initial_state)])
    offset = add("Reshape", add("Sub", state, initial_state), [state_size, 1])
    rounded = cast(offset, TensorProto.FLOAT)
    remainder = cast(add("Sub", offset, cast(rounded)), TensorProto.FLOAT)
    add("Reshape", add("Concat", rounded, remainder, axis=1), [2 * state_size], output="next_state")
    for (name, shape), value in zip(output_shapes.items(), outputs, strict=True):
        value = cast(value, TensorProto.FLOAT)
        add("Identity" if shape else "Squeeze", value, output=name)

    trained, state_shape = layout.sessions[index], (2 * state_size,)
    input_shapes = {"neural": (len(trained.heldout),), "state": state_shape}
    input_shapes |= {"inputs": (layout.n_inputs,)} if layout.n_inputs else {}
    signature = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
        for shapes in (input_shapes, output_shapes | {"next_state": state_shape})
    )
    result = helper.make_model_gen_version(
        writer.make_graph("step", *signature),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="lfads_suite",
        producer_version=__version__,
    )
    metadata = get_output_metadata(model, "filter") | {
        "bin_s": layout.bin_s,
        "input_names": layout.input_names,
        "adapt": adapt,
        "trial_state_size": 2 * trial_state_size,
    }
    metadata |= {"session": trained.name, "channel_id": trained.channel_id, "heldout": trained.heldout}
    helper.set_model_props(result, {name: json.dumps(value) for name, value in metadata.items()})
    return result
