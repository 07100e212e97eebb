"""Prices in seconds, from timings of a network's own layers in the runtime that it is meant for."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.optimize import nnls

from densenas.deploy.latency import Stopwatch
from densenas.deploy.layer_timing import Probe, probe_seconds
from densenas.graph.layer import Layer
from densenas.graph.tape import record
from densenas.shrinking.apply.original import Original
from densenas.shrinking.cost.prices import Bilinear, Part, Prices, parts_of, time_prices
from densenas.shrinking.search.plan import Plan

BLOCK = 16


def latency_prices(original: Original, watch: Stopwatch, dense_seconds: float) -> Prices:
    """Each layer is timed at its own widths and at about half of each, and interpolated.

    What the whole network takes beyond its layers goes to the other operations, such as
    concatenations, norms and changes of layout, by the number of values that they write.
    """
    network = original.network
    tape = record(network.model, watch.inputs, training=False)
    shapes = {
        op.place: op.activations[0].shape
        for op in tape.ops
        if op.place.ordinal == 0 and op.activations
    }
    probes = {
        (layer, part): list(_probes(layer, part, shapes[layer.calls[0].place]))
        for layer in network.layers.values()
        if layer.calls[0].place in shapes
        for part in parts_of(layer).values()
    }
    seconds = probe_seconds(
        {probe for own in probes.values() for probe in own}, watch.runtime, watch.device
    )
    kernels = {
        key: _interpolated(own, [seconds[probe] * len(key[0].calls) for probe in own])
        for key, own in probes.items()
    }

    def priced(per_value: float, per_multi_add: float, share: float = 1.0) -> Prices:
        def kernel(layer: Layer, part: Part) -> Bilinear:
            return Bilinear(*(share * term for term in kernels.get((layer, part), Bilinear())))

        # A slice is copied, and then joined with the others.
        return time_prices(network, kernel, per_value, 2 * per_value, per_multi_add)

    dense = Plan.dense(network)
    in_layers = priced(0, 0).total(dense)
    # A layer alone may be slower than among the others, where nothing else is left to explain.
    share = min(1.0, 0.9 * dense_seconds / in_layers) if in_layers else 1.0
    per_multi_add = share * in_layers / max(original.multi_adds, 1)
    rest = max(dense_seconds - priced(0, per_multi_add, share).total(dense), 0.02 * dense_seconds)
    prices = priced(rest / max(priced(1, 0, 0).total(dense), 1), per_multi_add, share)
    prices.fixed = dense_seconds - prices.total(dense)
    return prices


def _probes(layer: Layer, part: Part, shape: tuple[int, ...]) -> Iterator[Probe]:
    """The corners of a rectangle of inputs and outputs. A grouped layer has only its own size."""

    def widths(width: int) -> list[int]:
        half = width // 2 // BLOCK * BLOCK or width // 2
        return [width, half] if half and layer.groups == 1 else [width]

    sides = tuple(math.ceil(n / stride) for n, stride in zip(shape[2:], part.behind, strict=False))
    for inputs in widths(len(layer.inputs)):
        for outputs in widths(len(layer.outputs)):
            yield Probe(
                rows=shape[0] if layer.is_convolution else math.prod(shape[:-1]),
                sides=sides,
                inputs=inputs,
                outputs=outputs,
                groups=layer.groups,
                kernel=part.kernel,
                strides=part.strides,
                is_transposed=layer.is_transposed and layer.is_convolution,
            )


def _interpolated(probes: list[Probe], seconds: list[float]) -> Bilinear:
    """No term is negative, so that noise cannot make a narrower layer dearer."""
    design = np.array([[1, p.inputs, p.outputs, p.inputs * p.outputs] for p in probes], float)
    if len(probes) < 4:
        return Bilinear(per_pair=seconds[0] / design[0, 3])
    terms = nnls(design / design[0] / np.array(seconds)[:, None], np.ones(4))[0] / design[0]
    return Bilinear(*terms.tolist())
