"""Prices in seconds, from timings of a network's own layers in the runtime that it is meant for."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.optimize import nnls

from densenas.deploy.runtimes.base import Probe, Target
from densenas.graph.layer import Layer
from densenas.graph.network import Network
from densenas.graph.running import placed_like
from densenas.graph.tape import Op, record
from densenas.shrinking.apply.original import Original
from densenas.shrinking.cost.prices import Bilinear, Kernel, Prices, kernels_of, time_prices
from densenas.shrinking.search.plan import Plan

BLOCK = 16
"""Narrower probes are multiples of this, as the widths of a result will be."""


def latency_prices(original: Original, target: Target, inputs: Any, dense_seconds: float) -> Prices:
    """Each layer is timed at its own widths and at about half of each, and interpolated.

    What the whole network takes beyond its layers goes to the other operations, such as
    concatenations, norms and changes of layout, by the number of values that they write.
    """
    network = original.network
    tape = record(network.model, placed_like(network.model, inputs), training=False)
    applied = (op for op in tape.ops if op.place.ordinal == 0 and op.activations)
    shapes = {op.place: op.activations[0].shape for op in applied}
    probes = {
        (layer, part): list(_probes(layer, part, shapes[layer.calls[0].place]))
        for layer in network.layers.values()
        if layer.calls[0].place in shapes
        for part in kernels_of(layer).values()
    }
    seconds = target.layer_seconds({probe for some in probes.values() for probe in some})
    compiles = target.runtime.compiles_graphs
    runs = {x: len(x.calls) * (_share_after_pooling(x) if compiles else 1) for x, _ in probes}
    kernels = {
        key: _interpolated(some, [seconds[probe] * runs[key[0]] for probe in some])
        for key, some in probes.items()
    }
    fused = _fused(network) if compiles else set()

    def priced(per_value: float, per_mac: float, share: float = 1.0) -> Prices:
        def kernel(layer: Layer, part: Kernel) -> Bilinear:
            return Bilinear(*(share * term for term in kernels.get((layer, part), Bilinear())))

        # A slice is copied, and then joined with the others.
        return time_prices(network, kernel, per_value, 2 * per_value, per_mac, fused)

    dense = Plan.dense(network)
    in_layers = priced(0, 0).total(dense)
    # A layer alone may be slower than among the others, where nothing else is left to explain.
    share = min(1.0, 0.9 * dense_seconds / in_layers) if in_layers else 1.0
    per_mac = share * in_layers / max(original.multi_adds, 1)
    rest = max(dense_seconds - priced(0, per_mac, share).total(dense), 0.02 * dense_seconds)
    prices = priced(rest / max(priced(1, 0, 0).total(dense), 1), per_mac, share)
    prices.fixed = dense_seconds - prices.total(dense)
    return prices


def _fused(network: Network) -> set[Op]:
    """Norms and ReLUs that a compiled graph does within the operation before them."""
    hosts = {op for layer in network.layers.values() for op in layer.calls}
    fused = set[Op]()
    for op in network.tape.ops:
        if len(op.activations) == 1 and len(op.activations[0].consumers) == 1:
            before = op.activations[0].producer
            if op.name in ("relu", "dropout") or (op.name == "batch_norm" and before in hosts):
                fused.add(op)
    return fused


def _share_after_pooling(layer: Layer) -> float:
    """Of its positions. An exported 1×1 runs after the average pooling that it fed."""
    output = layer.calls[0].outputs[0]
    readers = [op.name.rstrip("123d") for op in output.consumers]
    if readers != ["avg_pool"] or layer.taps > 1 or not layer.is_convolution:
        return 1.0
    if any((stride, padding) != (1, 0) for stride, padding, _ in layer.geometry()):
        return 1.0
    return math.prod(output.consumers[0].outputs[0].shape) / math.prod(output.shape)


def _probes(layer: Layer, part: Kernel, shape: tuple[int, ...]) -> Iterator[Probe]:
    """The corners of a rectangle of inputs and outputs. A grouped layer has only its own size."""

    def widths(width: int) -> list[int]:
        half = width // 2 // BLOCK * BLOCK or width // 2
        return [width, half] if half and layer.groups == 1 else [width]

    sides = tuple(math.ceil(n / stride) for n, stride in zip(shape[2:], part.behind, strict=False))
    rows = shape[0] if layer.is_convolution else math.prod(shape[:-1])
    is_transposed = layer.is_transposed and layer.is_convolution
    for inputs in widths(len(layer.inputs)):
        for outputs in widths(len(layer.outputs)):
            yield Probe(rows, sides, inputs, outputs, layer.groups, *part[:2], is_transposed)


def _interpolated(probes: list[Probe], seconds: list[float]) -> Bilinear:
    """No term is negative, so that noise cannot make a narrower layer dearer."""
    design = np.array([[1, p.inputs, p.outputs, p.inputs * p.outputs] for p in probes], float)
    if len(probes) < 4:
        return Bilinear(per_pair=seconds[0] / design[0, 3])
    terms = nnls(design / design[0] / np.array(seconds)[:, None], np.ones(4))[0] / design[0]
    return Bilinear(*terms.tolist())
