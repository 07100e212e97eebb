"""A float32 graph in float16, but for the nodes that float16 would spoil.

The policy is that of mixed precision (Micikevicius et al., 2018): products are in float16, cheap
operations follow their inputs, and reductions, powers and all others stay in float32. So does any
node with a weight, or with an activation on the example, that is near the ends of float16's range.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from densenas.deploy.flat_model import FlatModel
from densenas.deploy.onnx_graph import agrees, run, session
from densenas.deploy.rewrites.editing import constant, tidy
from densenas.deploy.serialised import editable, serialised
from densenas.errors import DenseNASError

PEAKS = 2.0**-10, 2.0**13
"""The largest value of a float16 tensor lies between these. Below, its values lose digits; above,
an input that is eight times the example would overflow."""

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
_FOLLOWERS = {
    *("Add", "Clip", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Gelu", "HardSwish"),
    *("HardSigmoid", "Identity", "LeakyRelu", "Mul", "Pad", "PRelu", "Relu", "Reshape", "Shape"),
    *("Sigmoid", "Slice", "Split", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze", "Where"),
    # Their kernels accumulate in float32.
    *("AveragePool", "BatchNormalization", "LayerNormalization", "MaxPool", "Softmax"),
}


def in_half_precision(graph: bytes, flat: FlatModel) -> bytes:
    """With float16 inputs and outputs. It is checked against `flat`, which is in float32."""
    model = editable(graph)
    _cast_to_half(model.graph, _peaks(graph, flat))
    passes.NameFixPass()(tidy(model))
    half = serialised(model)
    if agrees(session(half), flat, flat.inputs) is False:
        raise DenseNASError(
            "In float16 this model is over 5% off on the example. Its inputs or outputs may exceed "
            "65,504, or need more than three digits. Export it without half."
        )
    return half


def _peaks(graph: bytes, flat: FlatModel) -> dict[str | None, float]:
    """The largest magnitude of each float32 tensor on the example, by name."""
    model = passes.ShapeInferencePass(strict_mode=False)(editable(graph)).model
    computed = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    computed = [value for value in computed if value.dtype == _FLOAT]
    model.graph.outputs.clear()
    for value in computed:
        model.graph.append(size := ir.node("Abs", [value]))
        model.graph.append(peak := ir.node("ReduceMax", size.outputs, {"keepdims": 0}))
        model.graph.outputs.append(peak.outputs[0])
    held = {x.name: constant(x) for x in model.graph.initializers.values() if x.dtype == _FLOAT}
    peaks = {name: float(np.abs(x).max(initial=0)) for name, x in held.items() if x is not None}
    found = run(session(serialised(passes.NameFixPass()(model).model)), flat.inputs)
    return peaks | {x.name: max(float(peak), 0) for x, peak in zip(computed, found, strict=True)}


def _cast_to_half(graph: ir.Graph, peaks: dict[str | None, float]) -> None:
    """Every tensor keeps a float32 form for the nodes that stay. Some casts are left unread."""
    halves: dict[ir.Value, ir.Value] = {}

    def floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
        return [value for value in values if value is not None and value.name in peaks]

    def fits(value: ir.Value) -> bool:
        return peaks[value.name] == 0 or PEAKS[0] <= peaks[value.name] <= PEAKS[1]

    def cast(value: ir.Value, dtype: ir.DataType, name: str | None) -> ir.Value:
        result = ir.val(name, dtype, value.shape)
        graph.append(ir.node("Cast", [value], {"to": dtype.value}, outputs=[result]))
        return result

    def half_of(value: ir.Value) -> ir.Value:
        name = f"{value.name}/half"
        if value not in halves and value.const_value is not None:
            weight = ir.tensor(value.const_value.numpy().astype(np.float16), name=name)
            graph.register_initializer(halves.setdefault(value, ir.val(name, const_value=weight)))
        return halves.get(value) or halves.setdefault(value, cast(value, _HALF, name))

    def turn_half(value: ir.Value) -> None:
        readers = value.uses()
        wide = cast(value, _FLOAT, f"{value.name}/float")
        for node, index in readers:
            node.replace_input_with(index, wide)
        peaks[wide.name], halves[wide], value.dtype = peaks[value.name], value, _HALF
        were_half.add(wide)

    were_half: set[ir.Value] = set()
    nodes = list(graph)
    for value in floats(graph.inputs):
        turn_half(value)
    for node in nodes:
        inputs, outputs = floats(node.inputs), floats(node.outputs)
        is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        follows = node.op_type in _FOLLOWERS and not is_square
        follows &= all(x in were_half or x.const_value is not None for x in inputs)
        if inputs and (follows or node.op_type in _PRODUCTS) and all(map(fits, inputs + outputs)):
            for value in inputs:
                node.replace_input_with(node.inputs.index(value), half_of(value))
            for value in outputs:
                turn_half(value)
        elif node.op_type in _PRODUCTS:  # The file still holds its weights in float16.
            for value in (x for x in inputs if x.const_value is not None and fits(x)):
                wide = cast(half_of(value), _FLOAT, f"{value.name}/float")
                node.replace_input_with(node.inputs.index(value), wide)
    for index, value in enumerate(graph.outputs):
        if value.dtype == _FLOAT:
            name, value.name = value.name, f"{value.name}/float"
            graph.outputs[index] = cast(value, _HALF, name)
