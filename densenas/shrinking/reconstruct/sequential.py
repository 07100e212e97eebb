"""Sequential layer-wise reconstruction (He et al., 2017) of every layer behind a change.

The recorded runs of all chunks are replayed together. All wait at a layer until it is fitted from
what it reads now to what the original wrote. So each layer also makes up for the errors of those
ahead of it, and the whole takes one pass.
"""

import torch
from torch import Tensor

from densenas.graph.layer import Layer
from densenas.graph.running import RandomStream, devices_of, full_precision
from densenas.shrinking.apply.masks import Fits, Masked, Reading, unrepaired
from densenas.shrinking.calibration.memory import HeapTrimmer, release_free_memory
from densenas.shrinking.calibration.moments import lowered
from densenas.shrinking.calibration.statistics import (
    LayerSamples,
    OnStep,
    SampledOutput,
    Statistics,
)
from densenas.shrinking.reconstruct.least_squares import Regression, Rows
from densenas.shrinking.search.plan import Plan

Stops = dict[tuple[Layer, int], int]

HELD_BACK = 7
"""One chunk in so many is fitted to by no layer, and keeps the fits from learning the samples."""


@torch.no_grad()
@full_precision()
def repair(
    plan: Plan,
    samples: LayerSamples,
    statistics: dict[Layer, Statistics],
    progress: OnStep,
    quick: bool,
) -> Fits:
    chunks, quotas, targets, recordings, _ = samples
    due = [layer for layer in _behind_a_change(plan) if layer in statistics and not layer.is_fixed]
    fits = unrepaired(plan, with_forms=False)
    calls = sorted((op.index, layer, use) for layer in due for use, op in enumerate(layer.calls))
    stops = {(layer, use): stop for stop, (_, layer, use) in enumerate(calls)}
    runs, trim = list[_Waiting](), HeapTrimmer()
    gathered = {layer: _Gathering() for layer in due}
    try:
        for (layer, use), stop in stops.items():
            progress(stop, len(stops))
            for number in range(len(runs), min(len(chunks), len(recordings), quotas.chunks[layer])):
                runs.append(_Waiting(plan, fits, stops, samples, number))
            for number, run in enumerate(runs):
                reading, target = run.go_to(stop), targets.get((layer, use, number))
                if reading is not None and target is not None:
                    gathered[layer].add(reading, target, is_held_back=number % HELD_BACK == 1)
                trim()
            # A layer that runs several times is fitted to its first call, and then to all.
            is_last = use == len(layer.calls) - 1
            if gathered[layer].parts and (use == 0 or is_last):
                blocks = quotas.blocks(layer, plan.features(layer))
                rows = gathered[layer].joined(keep=not is_last)
                trim()
                fits[layer.name] = Regression(plan, rows, blocks, statistics[layer], quick).fit()
                del rows
        progress(len(stops), len(stops))
    finally:
        for run in runs:
            run.close()
        release_free_memory()
    return fits


class _Gathering:
    """A layer's rows. Less the mean of the first ones, their features keep in a lower precision."""

    def __init__(self) -> None:
        self.parts: list[tuple[Tensor, ...]] = []
        self._shift: Tensor | float = 0.0

    def add(self, reading: Reading, target: SampledOutput, *, is_held_back: bool) -> None:
        sample, values = target.sample, target.values()
        features, wanted = sample.features(reading), values - sample.shortcut(reading)
        if not self.parts and reading.layer.offset is not None:
            self._shift = features.mean(1, keepdim=True)
        held = torch.full_like(sample.weights, is_held_back, dtype=torch.bool)
        self.parts.append((lowered(features - self._shift), sample.weights, values, wanted, held))

    def joined(self, *, keep: bool) -> Rows:
        features, *others = zip(*self.parts, strict=True)
        self.parts = self.parts if keep else []
        return Rows(self._shift, torch.cat(features, 1), *map(torch.cat, others))


def _behind_a_change(plan: Plan) -> list[Layer]:
    changed: dict[str, Layer] = {}
    for layer in plan.live_layers():
        if plan.changes(layer) or not changed.keys().isdisjoint(plan.feeds(layer)):
            changed[layer.name] = layer
    return list(changed.values())


class _Waiting(Masked):
    """A replay that stops before each call that is to be refitted."""

    is_lowered = True

    def __init__(self, plan: Plan, fits: Fits, stops: Stops, samples: LayerSamples, n: int) -> None:
        super().__init__(plan, fits)
        self._stops, self._at = stops, -1
        self._reading: Reading | None = None
        self._calls = samples.recordings[n].replay(samples.chunks[n](), self.make_call)
        self._random = RandomStream(n, *devices_of(plan.network.model))
        """A model that samples must draw what it drew when it was measured."""

    def go_to(self, stop: int) -> Reading | None:
        """None if this chunk takes a path that does not make that call."""
        with self._random.resumed():
            while self._at < stop:
                self._reading = None
                if (call := next(self._calls, None)) is None:
                    self._at = len(self._stops)
                elif reading := self.reading(*call):
                    self._at, self._reading = (
                        self._stops.get((reading.layer, reading.use), -1),
                        reading,
                    )
        return self._reading if self._at == stop else None

    def close(self) -> None:
        """It refers to itself, so its activations would stay until the next collection."""
        self._reading, self._calls = None, iter(())
        self._seen.clear()
