"""Runs the original model as if it had been shrunk, by giving its layers other weights."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from densenas.graph.copying import aliased
from densenas.graph.layer import Layer
from densenas.graph.nested import tree_map_only
from densenas.graph.running import call
from densenas.graph.tape import (
    WEIGHT_POSITIONS,
    FunctionMode,
    Place,
    Places,
    function_name,
    held_tensors,
)
from densenas.shrinking.calibration.moments import lowered
from densenas.shrinking.search.plan import Plan

LOWERED_FROM = 2**14
"""A layer with fewer weights gains less by a lower precision than its conversions take."""


class Fit(NamedTuple):
    """A layer's new weight, of the original's shape, and a constant to add to its output."""

    weight: Tensor
    offset: Tensor | None = None


Fits = dict[str, Fit]


@dataclass(frozen=True)
class Reading:
    """What one call of a layer is given."""

    layer: Layer
    use: int
    x: Tensor
    shortcut: Tensor | None
    """The other side of the sum that the layer feeds."""
    unpooled: Tensor | None
    """What `x` is the global average of."""


class Masked(FunctionMode):
    """One run. Subclasses watch the layers through `after`."""

    is_lowered = False
    """Large layers may run in a lower precision: their rounding averages out of statistics."""

    def __init__(self, plan: Plan, fits: Fits) -> None:
        super().__init__()
        self.network, self.fits = plan.network, fits
        self._places = Places(self.network.weight_names)
        layers = self.network.layers.values()
        self._layers = {layer.weight.name: layer for layer in layers}
        self._shortcuts = {layer.epilogue.shortcut for layer in layers if layer.epilogue}
        self._pools = {layer.pooled[0] for layer in layers if layer.pooled}
        self._seen: dict[Place | None, Tensor] = {}
        self._narrowed_norms = {
            place: (dim, torch.from_numpy(np.flatnonzero(plan.keep[units])))
            for place, (dim, units) in self.network.normalised.items()
            if not plan.keep[units].all()
        }

    def run(self, inputs: Any) -> Any:
        with self:
            return call(self.network.model, inputs)

    def after(self, reading: Reading, output: Tensor) -> Tensor:
        return output

    def intercept(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        return self.make_call(self._places.next(name, args, kwargs), func, args, kwargs)

    def make_call(self, place: Place, func: Any, args: Any, kwargs: Any) -> Any:
        if reading := self.reading(place, args, kwargs):
            at = WEIGHT_POSITIONS[place.function]
            result = self._apply(reading, at, func, list(args), dict(kwargs))
        elif place in self._narrowed_norms:
            result = _over_kept(func, args, kwargs, *self._narrowed_norms[place])
        else:
            result = func(*args, **kwargs)
        if place in self._shortcuts:
            self._seen[place] = result
        if place in self._pools:
            self._seen[place] = args[0]
        return result

    def reading(self, place: Place, args: Any, kwargs: Any) -> Reading | None:
        """None unless the call at `place` is a layer's."""
        if place.ordinal or (layer := self._layers.get(place.weight)) is None:
            return None
        x = args[WEIGHT_POSITIONS[place.function] - 1] if args else kwargs["input"]
        shortcut, unpooled = map(self._seen.get, _watched(layer))
        return Reading(layer, place.use, x, shortcut, unpooled)

    def _apply(self, reading: Reading, at: int, func: Any, args: Any, kwargs: Any) -> Tensor:
        for place in _watched(layer := reading.layer):
            self._seen.pop(place, None)
        fit = self.fits.get(layer.name)
        if fit is not None and at < len(args):
            args[at] = fit.weight
        elif fit is not None:
            kwargs["weight"] = fit.weight
        is_large = math.prod(layer.weight.shape) >= LOWERED_FROM
        if self.is_lowered and is_large and not kwargs and not torch.is_autocast_enabled("cpu"):
            output = func(*tree_map_only(Tensor, lowered, args)).to(reading.x.dtype)
        else:
            output = func(*args, **kwargs)
        if fit is not None and fit.offset is not None:
            output += fit.offset.view(-1, *[1] * len(layer.kernel))
        return self.after(reading, output)


def _watched(layer: Layer) -> tuple[Place | None, Place | None]:
    """The calls that make its shortcut, and that pool its input."""
    return layer.epilogue.shortcut if layer.epilogue else None, layer.pooled and layer.pooled[0]


def _over_kept(func: Any, args: tuple[Any, ...], kwargs: Any, dim: int, kept: Tensor) -> Tensor:
    """A norm, or a statistic for one, over the channels that are kept."""
    x, kept = args[0], kept.to(args[0].device)
    rest, kwargs = tree_map_only(Tensor, lambda vector: vector[kept], (list(args[1:]), kwargs))
    if not function_name(func).endswith("norm"):
        return func(x.index_select(dim, kept), *rest, **kwargs)
    normed = func(x.index_select(dim, kept), (len(kept),), *rest[1:], **kwargs)
    return normed.new_zeros(x.shape).index_copy(dim, kept, normed)


def kept_matrix(plan: Plan, layer: Layer) -> Tensor:
    """The original weight as a matrix, with zeros for all that is dropped."""
    assert layer.weight.constant is not None
    matrix = layer.as_matrix(layer.weight.constant.detach())
    columns = torch.from_numpy(plan.features(layer).flatten()).to(matrix.device)
    rows = torch.from_numpy(plan.keep[layer.outputs]).to(matrix.device)
    return matrix * columns * rows.view(layer.groups, -1, 1)


def unrepaired(plan: Plan, *, with_forms: bool = True) -> Fits:
    """The original weights under the plan's masks."""
    fits = {}
    for name, layer in plan.network.layers.items():
        if plan.changes(layer):
            weight = layer.as_weight(kept_matrix(plan, layer))
            for move in plan.form(layer) if with_forms else ():
                weight = move.masked(weight)
            fits[name] = Fit(weight)
    return fits


@torch.no_grad()
def with_fits(model: nn.Module, plan: Plan, fits: Fits) -> nn.Module:
    """A copy of `model`, still of full size, that shares the new weights and the rest."""
    model = aliased(model)
    held = held_tensors(model)
    for name, fit in fits.items():
        layer = plan.network.layers[name]
        if not layer.is_fixed:
            weight = held[str(layer.weight.name)]
            new = fit.weight.to(weight)
            is_alike = new.stride() == weight.stride()
            weight.data = new if is_alike else torch.empty_like(weight).copy_(new)
        if fit.offset is not None and layer.offset is not None:
            bias = held[layer.offset[0]]
            bias.data = bias.add(fit.offset.to(bias), alpha=layer.offset[1])
    return model
