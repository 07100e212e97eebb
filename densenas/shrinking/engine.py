"""Measures a network once, and then repairs and judges any plan for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import nn

from densenas.graph.layer import Layer
from densenas.graph.nested import tensors
from densenas.graph.running import call
from densenas.quality.fidelity import Fidelity
from densenas.quality.judge import Judge, objective_for
from densenas.quality.objective import Objective
from densenas.shrinking.apply.masks import Fits, Masked, unrepaired
from densenas.shrinking.apply.original import Original
from densenas.shrinking.apply.verification import Checker
from densenas.shrinking.calibration.drawing import DataRow
from densenas.shrinking.calibration.memory import OffloadFile, require_bytes
from densenas.shrinking.calibration.positions import Quotas, chunk_size, written_bytes
from densenas.shrinking.calibration.samples import CHOOSING_SHARE, CalibrationSet
from densenas.shrinking.calibration.statistics import LayerSamples, Statistics, measure
from densenas.shrinking.importance.brain_surgeon import Sensitivity
from densenas.shrinking.importance.trial_cuts import MOST_TRIALS, correct
from densenas.shrinking.reconstruct.sequential import repair
from densenas.shrinking.search.plan import Plan
from densenas.tasks.base import batch_size

Report = Callable[[str, int, int], None]
"""Takes a stage, a step and the number of steps."""

TRIAL_PASSES, FEWEST_TRIAL_SAMPLES, MOST_TRIAL_SAMPLES = 2.5, 4, 32
"""The trial cuts of all layers take as long as this many passes over the samples to fit to."""

QUICK_SHARE, FEWEST_QUICK_SAMPLES = 0.2, 64
"""A quick repair uses this share of the samples."""

EVIDENCE_SHARE = 0.25
"""Of the samples that are fitted to, from which the kind and scale of the outputs are taken."""


class Engine:
    """The samples are split in three: to fit to, to choose by, and to confirm on.

    Args:
        outputs: the kind of output, if it is not to be recognised.
    """

    def __init__(
        self,
        original: Original,
        calibration: CalibrationSet,
        report: Report,
        outputs: str | None = None,
    ) -> None:
        self.original, self.network, self.report = original, original.network, report
        self.calibration, self.dense = calibration, Plan.dense(original.network)
        self._outputs = outputs
        self.checker = Checker(original, calibration)
        self.chunk_size = chunk_size(self.network.tape, batch_size(original.inputs))
        fitting, choosing, self._confirming = calibration.three_parts()
        self.held_out, self._choosing = choosing + self._confirming, choosing or fitting
        self._fitting, self._trials, self._unit_loss = fitting, dict[Any, float](), 1.0
        # Repair holds out a chunk in seven, so there must be some.
        most = min(self.chunk_size, 128, math.ceil(calibration.count / 9))
        self.fitted = calibration.on_demand(fitting, most)
        chunks = [partial(_chunk, calibration, self.fitted, at) for at in range(len(self.fitted))]
        scales = [_size(chunk) / _size(original.inputs) for chunk in self.fitted]
        self._samples = LayerSamples(chunks, Quotas(self.network, scales), {}, [], OffloadFile())
        # The backward pass keeps at least half of what the forward pass writes.
        activations = max(scales) * written_bytes(self.network.tape) / 2
        least = self._samples.quotas.covariance_bytes / 2 + activations
        require_bytes(least, next(self.network.model.parameters()).device)

    def runner(self, model: nn.Module) -> Callable[[Any], Any]:
        return lambda batch: call(model, self.calibration.placed(batch, model))

    def repaired(self, plan: Plan, *, quick: bool = False) -> Fits:
        """A `quick` repair is to compare plans by."""
        share = max(QUICK_SHARE, FEWEST_QUICK_SAMPLES / self.calibration.count) if quick else 1
        chunks = self._samples.chunks[: math.ceil(share * len(self.fitted))]
        progress = partial(self.report, "judge" if quick else "repair")
        return repair(plan, self._samples._replace(chunks=chunks), self.statistics, progress, quick)

    def best_fits(self, plan: Plan, *, quick: bool = False) -> Fits:
        """The repair, unless the original's weights do better without it."""
        candidates = self.repaired(plan, quick=quick), unrepaired(plan)
        return min(candidates, key=partial(self.loss, plan))

    def loss(self, plan: Plan, fits: Fits, judge: Judge | None = None) -> float:
        """On the samples that are held out to choose by."""
        return (judge or self.judge).loss(self._runner_of(plan, fits))

    def assessed(self, plan: Plan, fits: Fits) -> Fidelity:
        """`loss`, and with it the drop."""
        return self.judge(self._runner_of(plan, fits))

    def _runner_of(self, plan: Plan, fits: Fits) -> Callable[[Any], Any]:
        if all(move.changes_weights for form in plan.forms.values() for move in form):
            return lambda batch: Masked(plan, fits).run(self.calibration.placed(batch))
        genotype = self.original.genotype(plan)
        return self.runner(self.original.built(plan, genotype, fits, working=True))

    def trial_loss(self, plan: Plan) -> float:
        """Of a plan that changes no weight, in the unit of the `sensitivities`."""
        if (key := tuple(plan.forms.items())) not in self._trials:
            self._trials[key] = self.loss(plan, {}, self._trial_judge) / self._unit_loss
        return self._trials[key]

    @cached_property
    def _trial_judge(self) -> Judge:
        count = math.ceil(MOST_TRIAL_SAMPLES / self._choosing[0].size)
        return self._judge_of((self._choosing + self._fitting)[:count])

    def fidelity(self, model: nn.Module) -> Fidelity:
        """On the samples that neither fitted nor chose anything."""
        found = self._confirmer(self.runner(model))
        return replace(found, samples=sum(row.size for row in self._confirming))

    @cached_property
    def measure(self) -> Objective:
        model, count = self.network.model, math.ceil(EVIDENCE_SHARE * len(self.fitted))
        evidence = self._outputs, model, self.calibration.has_class_labels
        return objective_for(self.runner(model), self.fitted[:count], *evidence)

    @cached_property
    def judge(self) -> Judge:
        """Chooses among candidates. Their loss is steady, so a few of the samples will do."""
        return self._judge_of(
            self._choosing[: math.ceil(CHOOSING_SHARE * len(self.calibration.rows))]
        )

    @cached_property
    def _confirmer(self) -> Judge:
        return self._judge_of(self._confirming or self._choosing)

    def _judge_of(self, rows: list[DataRow]) -> Judge:
        batches = self.calibration.batched(rows, self.chunk_size)
        return Judge(self.runner(self.network.model), batches, self.measure)

    @cached_property
    def statistics(self) -> dict[Layer, Statistics]:
        found = measure(self.dense, self._samples, self.measure, partial(self.report, "measure"))
        # A layer that no output depended on, such as an unchosen expert, would seem free to cut.
        for layer in set(self.dense.live_layers()) - found.keys():
            for group in self.network.dependency_groups:
                if np.isin(group.units, [*layer.inputs, *layer.outputs]).any():
                    self.checker.barred[group] = "a layer that no sample reached would suffer"
        return found

    @cached_property
    def sensitivities(self) -> dict[Layer, Sensitivity]:
        found = {layer: Sensitivity(x, self._samples.file) for layer, x in self.statistics.items()}
        samples = sum(row.size for row in self._fitting)
        count = round(TRIAL_PASSES * samples / max(min(len(found), MOST_TRIALS), 1))
        fewest = 1 if self.measure.measures[0].answers_each_token else FEWEST_TRIAL_SAMPLES
        count = min(max(count, fewest), MOST_TRIAL_SAMPLES)
        rows = self._choosing[: math.ceil(count / self._choosing[0].size)]
        loss_of = partial(self.loss, self.dense, judge=self._judge_of(rows))
        progress = partial(self.report, "probe")
        evidence = sum(row.size for row in rows) * FEWEST_TRIAL_SAMPLES // fewest
        self._unit_loss = correct(found, loss_of, evidence, progress)
        return found


def _chunk(calibration: CalibrationSet, batches: Sequence[Any], at: int) -> Any:
    return calibration.placed(batches[at])


def _size(inputs: Any) -> int:
    return sum(x.numel() for x in tensors(inputs).values())
