"""The quality that a result must keep, and the search for the deepest cut that keeps it."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, Any

from pydantic import Field
from torch import nn

from densenas.graph.running import call
from densenas.quality.fidelity import Fidelity
from densenas.quality.judge import Judge
from densenas.settings import Settings
from densenas.shrinking.calibration.drawing import MOST_BYTES
from densenas.shrinking.calibration.samples import CalibrationSet
from densenas.tasks.base import BaseTask, batch_size, take_samples, validate
from densenas.tasks.distillation import Distillation
from densenas.text import counted

HELD_OUT = 0.2, 0.35
"""The shares of the samples to choose by and to confirm on. The second narrows the interval."""

FEWEST_SAMPLES = 3
"""To confirm on. Fewer have no interval."""

RANKING_SAMPLES = 12
"""Enough to tell which of two changes does more harm."""

MOST_ATTEMPTS = 4
"""Each takes a reconstruction, and lets the confirming samples choose a little."""

FIRST_CUT, FINEST_CUT, DEEPEST_CUT = 0.18, 0.04, 3.0
"""A cut is −log of the share of the cost that stays."""

GROWTH, AIM = 2.2, 0.9
"""The loss grows with about this power of the cut, and each attempt aims at this share of what may
be lost."""


class FloorSettings(Settings):
    max_drop: Annotated[float, Field(ge=0)] | None = None


@dataclass(frozen=True)
class Assessment:
    """What a candidate loses, in the unit of `max_drop`."""

    drop: float
    bound: float
    """The end of the drop's interval, which is what must stay within `max_drop`."""
    fidelity: Fidelity | None
    metrics: dict[str, float] = field(default_factory=dict)
    """The task's, on its validation samples."""


class QualityFloor:
    """Candidates are chosen on some samples, and confirmed on others that chose nothing.

    A task's validation set is seldom large enough to resolve a point. So where its metric is in
    the unit of the output's measure, that measure chooses, and both must confirm. Any other metric
    chooses on half of the validation batches, and confirms on the rest.
    """

    def __init__(
        self,
        samples: CalibrationSet,
        choosing: Sequence[Any],
        confirming: Sequence[Any],
        data: object,
        max_drop: float | None,
        outputs: str | None,
    ) -> None:
        self._samples, self._confirming, self._original = samples, confirming, samples.model
        evidence = outputs, self._original, samples.has_class_labels
        self._chooser = Judge(self._runner(self._original), choosing, *evidence)
        self.measure = self._chooser.measure
        self.max_drop = self.measure.default_max_drop if max_drop is None else max_drop
        self.task = data if isinstance(data, BaseTask) else None
        self.metrics = validate(self._original, self.task) if self.task else {}
        """The original's."""
        self._halves: list[tuple[BaseTask, float]] = []
        self._task_confirms = False
        if self.task and not isinstance(self.task, Distillation):
            self._task_confirms = self._shares_unit(self.task)
            if not self._task_confirms and max_drop is not None:
                halves = _halves(self.task)
                self._halves = [(x, x.merit(validate(self._original, x))) for x in halves]
        self._can_tell = self._task_confirms or sum(map(batch_size, confirming)) >= FEWEST_SAMPLES
        sizes = list(itertools.accumulate(map(batch_size, choosing)))
        self._ranking = 1 + sum(size < RANKING_SAMPLES for size in sizes)
        self._narrowing = math.sqrt(sizes[-1] / sum(map(batch_size, confirming or choosing)))

    @property
    def decided_by(self) -> str:
        return self.task.metric if self.task and self._halves else self.measure.name

    def loss(self, network: nn.Module) -> float:
        """Quick, and only to rank by."""
        return self._chooser.loss(self._runner(network), self._ranking)

    def estimate(self, network: nn.Module) -> Assessment:
        """Its bound is what `confirm` is expected to give."""
        found = self._chooser(self._runner(network))
        if self._halves:
            return Assessment(drop := self._task_drop(network, 0), drop, found)
        return Assessment(
            found.drop, found.drop + (found.high - found.drop) * self._narrowing, found
        )

    def confirm(self, network: nn.Module) -> Assessment:
        found = self._confirmer(self._runner(network))
        found = found if self._confirming else replace(found, samples=0)
        metrics = validate(network, self.task) if self.task else {}
        if self._halves:
            return Assessment(drop := self._task_drop(network, 1), drop, found, metrics)
        if self.task and self._task_confirms:
            drop = self.task.merit(self.metrics) - self.task.merit(metrics)
            return Assessment(drop, max(drop, found.high), found, metrics)
        return Assessment(found.drop, found.high, found, metrics)

    def admits(self, assessment: Assessment) -> bool:
        """Whatever changes the outputs needs enough samples for an interval."""
        can_tell = assessment.fidelity is None or self._can_tell
        return can_tell and assessment.bound <= self.max_drop

    def may_admit(self, estimate: Assessment) -> bool:
        """Whether it is worth confirming. The few samples that choose must not also veto."""
        return self.admits(replace(estimate, bound=estimate.drop))

    def used(self, assessment: Assessment, before: float = 0.0) -> float:
        """The share that it takes of what may be lost, if `before` is lost already."""
        share = (assessment.bound - before) / max(self.max_drop - before, 1e-12)
        return share if math.isfinite(share) else math.inf

    def doubt(self, assessment: Assessment) -> str:
        """What to say of a candidate that may be within the floor, but cannot be shown to be."""
        found, count = assessment.fidelity, self._samples.count
        if found and not self._can_tell:
            least = math.ceil(FEWEST_SAMPLES / HELD_OUT[1])
            return f"{counted(count, 'sample')} cannot tell. Give at least {least}, or better 500."
        if self._halves or not found or not assessment.drop < self.max_drop < assessment.bound:
            return ""
        if found.kind == "upscaling":  # More samples would not narrow its interval much.
            return ""
        needed = found.samples_needed(self.max_drop) / HELD_OUT[1]
        enough = math.ceil(max(needed, 1.2 * count))
        too_few = f"{count:,} samples are too few to tell."
        if enough / count * sum(row.nbytes for row in self._samples.rows) > MOST_BYTES:
            return f"{too_few} About {enough:,} would, but they would pass the limit of 1 GB."
        return f"{too_few} About {enough:,} would do, with `samples` set to that."

    @cached_property
    def _confirmer(self) -> Judge:
        if not self._confirming:
            return self._chooser
        return Judge(self._runner(self._original), self._confirming, self.measure)

    def _runner(self, network: nn.Module) -> Callable[[Any], Any]:
        return lambda batch: call(network, self._samples.placed(batch, network))

    def _shares_unit(self, task: BaseTask) -> bool:
        if self.measure.name == "upscaling":
            return "psnr" in task.metric.lower()
        is_share = task.higher_is_better and 0 <= self.metrics[task.metric] <= 1
        return is_share and self.measure.name in ("classes", "tags", "detections")

    def _task_drop(self, network: nn.Module, half: int) -> float:
        task, original = self._halves[half]
        return original - task.merit(validate(network, task))


def search_cuts(attempt: Callable[[float], float]) -> None:
    """Closes in on the smallest share of the cost that is within the floor.

    `attempt(share)` makes a candidate, keeps it if it is the best so far, and returns the part of
    the allowed loss that it used.
    """
    cut, power, within, beyond, last = FIRST_CUT, GROWTH, 0.0, math.inf, None
    for _ in range(MOST_ATTEMPTS):
        used = min(max(attempt(math.exp(-cut)), 0.005), 1e3)
        if last and abs(run := math.log(cut / last[0])) > 0.15:
            power = min(max(math.log(used / last[1]) / run, 1.3), 4)
        within, beyond = (cut, beyond) if used <= 1 else (within, cut)
        last = cut, used
        cut = min(cut * min(max((AIM / used) ** (1 / power), 0.3), 2.5), DEEPEST_CUT)
        if cut >= beyond or (used > 1 and within and cut <= within):
            cut = (within + beyond) / 2
        if cut < within + FINEST_CUT:
            return


def _halves(task: BaseTask) -> list[BaseTask]:
    """Copies that validate on every other batch or sample. The task twice, if it has no two."""
    some, axis = list(itertools.islice(task.validation_batches(), 2)), task.batch_axis
    if sum(batch_size(batch, axis) for batch in some) < 2:
        return [task, task]

    def every_other(first: int) -> Iterator[Any]:
        if len(some) == 1:
            return iter([take_samples(some[0], slice(first, None, 2), axis)])
        return itertools.islice(task.validation_batches(), first, None, 2)

    halves = [copy.copy(task), copy.copy(task)]
    for first, half in enumerate(halves):
        half.validation_batches = partial(every_other, first)  # type: ignore[method-assign]
    return halves
