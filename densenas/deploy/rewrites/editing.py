"""Reading and editing an ONNX graph."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from densenas.deploy.flat_model import Feed
from densenas.deploy.onnx_graph import session
from densenas.deploy.serialised import serialised

HELD_WEIGHTS = 2**26
"""Above so many bytes a session maps its weights from a file, which spares three copies."""


def constant(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def activations(node: ir.Node) -> list[ir.Value]:
    """The float inputs that are no constants."""
    return [x for x in operands(node) if x.const_value is None and x.dtype == ir.DataType.FLOAT]


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read the values of a tensor, and not only its shape."""
    return [node for node in value.consumers() if node.op_type != "Shape"]


def sole_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    nodes = value.consumers()
    is_sole = len(nodes) == 1 and not value.is_graph_output() and nodes[0].graph is value.graph
    return nodes[0] if is_sole and nodes[0].op_type in op_types else None


def shape(value: ir.Value) -> tuple[int, ...]:
    """At the example of `note_shapes`. A rewrite may rely on ranks and channels, not on sizes."""
    held = value.const_value
    return value.meta.get("shape", ()) if held is None else tuple(held.shape.numpy())


def set_input(node: ir.Node, index: int, value: Any) -> None:
    """An array becomes a new constant, since others may read the old one."""
    node.resize_inputs(max(len(node.inputs), index + 1))
    old = node.inputs[index]
    node.replace_input_with(index, _as_value(node, value))
    if old is not None and old.is_initializer() and not old.uses() and not old.is_graph_output():
        del old.graph.initializers[old.name]  # type: ignore[union-attr, arg-type]


def insert(before: ir.Node, op_type: str, *inputs: Any, outputs: int = 1, **options: Any) -> Any:
    """The output of a new node, or a sequence of its `outputs`. Arrays become constants."""
    values = [_as_value(before, each) for each in inputs]
    before.prepend(node := ir.node(op_type, values, options, num_outputs=outputs))
    return node.outputs[0] if outputs == 1 else node.outputs


def replace(old: ir.Value, new: ir.Value, *, but: ir.Node | None = None) -> None:
    """`new` takes the place of `old`, for all that read it `but` one."""
    new.type = old.type
    new.meta.update(old.meta)
    for node, index in old.uses():
        if node is not but:
            node.replace_input_with(index, new)
    assert old.graph is not None
    for index, output in enumerate(old.graph.outputs):
        if output is old:
            new.shape, old.name, new.name = old.shape, new.name, old.name
            old.graph.outputs[index] = new


def substitute(node: ir.Node, op_type: str, *inputs: Any, **options: Any) -> ir.Value:
    """A new node in the place of `node`, and under its name."""
    output = insert(node, op_type, *inputs, **options)
    replace(node.outputs[0], output)
    output.producer().name, node.name = node.name, None
    return output


def append(value: ir.Value, op_type: str, *others: Any, **options: Any) -> ir.Value:
    """Puts a new node between `value` and all that read it."""
    producer = value.producer()
    assert producer is not None
    node = ir.node(op_type, [value, *(_as_value(producer, each) for each in others)], options)
    producer.append(node)
    replace(value, node.outputs[0], but=node)
    return node.outputs[0]


def tidy(model: ir.Model) -> ir.Model:
    passes.RemoveUnusedNodesPass()(model)
    model.graph.sort()
    return model


def graph_bytes(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def observed(
    model: ir.Model, values: Iterable[ir.Value], feeds: Iterable[Feed]
) -> Iterator[dict[ir.Value, Any]]:
    """What `values` hold in each run."""
    graph, values, probe = model.graph, list(dict.fromkeys(values)), model.clone()
    inner = [x for x in values if not x.is_graph_input()]
    twins = ir.convenience.create_value_mapping(probe.graph)
    probe.graph.outputs.extend(twins[str(x.name)] for x in inner if not x.is_graph_output())
    runtime = session(saved := serialised(probe, HELD_WEIGHTS))
    for feed in feeds:
        given = {x: feed[str(x.name)] for x in graph.inputs}
        made = runtime.run([x.name for x in inner], {x.name: given[x] for x in given})
        yield {x: given[x] for x in values if x in given} | dict(zip(inner, made, strict=False))
    del runtime, saved  # in this order, since the session maps the weights' file


def same_outputs(model: ir.Model, original: ir.Model, feed: Feed) -> bool:
    ours, theirs = (next(observed(m, m.graph.outputs, [feed])).values() for m in (model, original))
    return all(
        a.shape == b.shape and np.allclose(a, b, 0, 1e-3 * np.abs(b[np.isfinite(b)]).max(initial=0))
        for a, b in zip(ours, theirs, strict=True)
    )


def note_shapes(model: ir.Model, feed: Feed) -> None:
    """By running it: ONNX's own inference loses even the rank behind a computed reshape."""
    if any(x.type is None for node in model.graph for x in node.outputs):
        passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    graph = model.graph
    values = [*graph.inputs, *(x for node in graph for x in node.outputs if x.name)]
    probes = {x: ir.node("Shape", [x]) for x in values if isinstance(x.type, ir.TensorType)}
    graph.extend(probes.values())
    shapes = next(observed(model, (node.outputs[0] for node in probes.values()), [feed]))
    for value, node in probes.items():
        value.meta["shape"] = tuple(shapes[node.outputs[0]].tolist())
    graph.remove(probes.values(), safe=True)


def _as_value(node: ir.Node, value: Any) -> ir.Value:
    """An array becomes a new constant in the graph of `node`."""
    if isinstance(value, ir.Value):
        return value
    graph = node.graph
    assert graph is not None
    names = (f"const.{number}" for number in itertools.count(len(graph.initializers)))
    name = next(name for name in names if name not in graph.initializers)
    held = ir.val(name, const_value=ir.tensor(np.asarray(value, order="C")))
    graph.register_initializer(held)
    return held
