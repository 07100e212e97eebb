"""Measures a network once, and then repairs and judges any plan for it."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from torch import nn

from densenas.graph.layer import Layer
from densenas.graph.nested import tensors
from densenas.graph.running import call
from densenas.shrinking.apply.masks import Fits, Masked
from densenas.shrinking.apply.original import Original
from densenas.shrinking.apply.verification import Checker
from densenas.shrinking.calibration.positions import Quotas, chunk_size
from densenas.shrinking.calibration.samples import CalibrationSet
from densenas.shrinking.calibration.statistics import LayerSamples, Statistics, measure
from densenas.shrinking.fidelity import Judge
from densenas.shrinking.importance.brain_surgeon import Sensitivity
from densenas.shrinking.importance.trial_cuts import MOST_TRIALS, correct
from densenas.shrinking.reconstruct.sequential import repair
from densenas.shrinking.search.plan import Plan
from densenas.tasks.base import batch_size

Report = Callable[[str, int, int], None]
"""Takes a stage, a step and the number of steps."""

TRIAL_PASSES, FEWEST_TRIAL_SAMPLES, MOST_TRIAL_SAMPLES = 2, 4, 32
"""The trial cuts of all layers take about as long as this many passes over the samples."""

QUICK_SHARE, FEWEST_QUICK_SAMPLES = 0.2, 64
"""A quick repair uses this share of the samples."""


class Engine:
    def __init__(self, original: Original, calibration: CalibrationSet, report: Report) -> None:
        self.original, self.network, self.report = original, original.network, report
        self.calibration, self.dense = calibration, Plan.dense(original.network)
        self.checker = Checker(original, calibration)
        self.chunk_size = chunk_size(self.network, batch_size(original.inputs))
        self.fitted, self._held = calibration.chunks(self.chunk_size)
        chunks = [partial(calibration.placed, chunk) for chunk in self.fitted]
        scales = [_size(chunk) / _size(original.inputs) for chunk in self.fitted]
        self._samples = LayerSamples(chunks, Quotas(self.network, scales), {})

    def runner(self, model: nn.Module) -> Callable[[Any], Any]:
        return lambda batch: call(model, self.calibration.placed(batch, model))

    def repaired(self, plan: Plan, *, quick: bool = False) -> Fits:
        """A `quick` repair is to compare plans by."""
        share = max(QUICK_SHARE, FEWEST_QUICK_SAMPLES / self.calibration.count) if quick else 1
        chunks = self._samples.chunks[: math.ceil(share * len(self.fitted))]
        progress = partial(self.report, "judge" if quick else "repair")
        return repair(plan, self._samples._replace(chunks=chunks), self.statistics, progress, quick)

    def loss(self, plan: Plan, fits: Fits, judge: Judge | None = None) -> float:
        """On the samples that are held out."""
        return (judge or self.judge)(
            lambda batch: Masked(plan, fits).run(self.calibration.placed(batch))
        )[0]

    @cached_property
    def judge(self) -> Judge:
        held = sum(map(batch_size, self._held))
        return Judge(self.runner(self.network.model), self._held or self.fitted, held)

    @cached_property
    def statistics(self) -> dict[Layer, Statistics]:
        progress = partial(self.report, "measure")
        return measure(self.dense, self._samples, self.judge.yardstick, progress)

    @cached_property
    def sensitivities(self) -> dict[Layer, Sensitivity]:
        found = {layer: Sensitivity(measured) for layer, measured in self.statistics.items()}
        count = round(TRIAL_PASSES * self.calibration.count / max(min(len(found), MOST_TRIALS), 1))
        count = min(max(count, FEWEST_TRIAL_SAMPLES), MOST_TRIAL_SAMPLES)
        batches = self.calibration.divided(self.judge.batches, count)
        sizes = list(itertools.accumulate(map(batch_size, batches)))
        batches = batches[: max(1, sum(size <= 1.25 * count for size in sizes))]
        judge = Judge(self.runner(self.network.model), batches, 0, self.judge.yardstick)
        loss_of = partial(self.loss, self.dense, judge=judge)
        correct(found, loss_of, sizes[len(batches) - 1], partial(self.report, "probe"))
        return found


def _size(inputs: Any) -> int:
    return sum(x.numel() for x in tensors(inputs).values())
