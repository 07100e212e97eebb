"""Compares candidates with the original on the same samples, one batch at a time."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError, suggestion
from densenas.graph.nested import TreePath, map_tensors
from densenas.graph.running import gpus_in_use, seeded
from densenas.graph.tape import results_of
from densenas.quality.fidelity import Fidelity
from densenas.quality.measure import Measure, Observation, spread_out
from densenas.quality.objective import Objective
from densenas.quality.outputs import Outputs, named_inputs, paired, real_tokens
from densenas.quality.recognition import MEASURES, recognise

Runner = Callable[[Any], Any]
"""From a batch of inputs to the output, in the model's own structure."""

EVIDENCE_SAMPLES, EVIDENCE_BYTES = 256, 2**27
"""The measures are fitted to the first outputs, up to either of these."""
EXCERPT = 2**14
"""The values of a batch's output on which `Fidelity.error` is measured."""
RESAMPLINGS, TAIL = 400, 0.05


@dataclass(frozen=True)
class _Kept:
    """What stays of the original's output for one batch."""

    shapes: dict[TreePath, torch.Size]
    references: list[Any]
    excerpts: dict[TreePath, tuple[tuple[Tensor, ...], Tensor]]


class Judge:
    """Runs the original once, and keeps a bounded amount for each sample.

    Args:
        outputs: the kind of output, or another judge's `measure`. By default it is recognised.
        model: the original, as evidence of that.
        has_class_labels: whether an output of unclear kind is known to be logits.

    >>> import torch
    >>> judge = Judge(lambda x: x, list(torch.randn(4, 16, 3)))
    >>> judge.measure.name, round(judge(lambda x: 1.05 * x).drop, 2)
    ('values', 0.05)
    """

    @torch.no_grad()
    def __init__(
        self,
        original: Runner,
        batches: Sequence[Any],
        outputs: str | Objective | None = None,
        model: nn.Module | None = None,
        has_class_labels: bool = False,
    ) -> None:
        self.batches = batches
        first: list[Observation] = []
        if not isinstance(outputs, Objective):
            outputs, first = _fitted(original, batches, outputs, model, has_class_labels)
        self.measure = outputs
        self._kept = [self._keep(original, x, first.pop(0) if first else None) for x in batches]
        self._spreads: dict[TreePath, float] = {}
        for path in self._kept[0].excerpts:
            values = torch.cat([kept.excerpts[path][1] for kept in self._kept])
            self._spreads[path] = float(values.std(correction=0)) or 1

    def _keep(self, original: Runner, batch: Any, seen: Observation | None) -> _Kept:
        def rerun(old: Tensor, new: Tensor) -> Outputs:
            return _results(original, map_tensors(lambda x: new if x is old else x, batch))

        measures, parameters = self.measure.measures, self.measure.parameters
        seen = seen or _observed(original, batch, parameters)
        # `batches` may make each anew when it is asked for, and `rerun` needs these very tensors.
        seen = Observation(seen.outputs, named_inputs(batch, parameters))
        references = [measure.kept(seen, rerun) for measure in measures]
        excerpts = {path: _excerpt(seen, path) for measure in measures for path in measure.paths}
        return _Kept({path: x.shape for path, x in seen.outputs.items()}, references, excerpts)

    @torch.no_grad()
    def loss(self, candidate: Runner, batches: int | None = None) -> float:
        """`Fidelity.loss` alone, on all the batches or so many of the first. It is quicker."""
        losses = []
        for outputs, kept in self._runs(candidate, batches):
            if outputs is None:
                return math.inf
            losses.append(self._each(outputs, kept, "losses"))
        return _total(losses)

    @torch.no_grad()
    def __call__(self, candidate: Runner) -> Fidelity:
        losses, statistics, errors = [], [], [torch.zeros(0)]
        for outputs, kept in self._runs(candidate, None):
            if outputs is None:
                return self._failure()
            losses.append(self._each(outputs, kept, "losses"))
            if not math.isfinite(_total(losses[-1:])):
                return self._failure()
            statistics.append(self._each(outputs, kept, "statistics"))
            for path, (where, values) in kept.excerpts.items():
                ours = torch.atleast_1d(outputs[path])[where].float().cpu()
                errors.append((ours - values) / self._spreads[path])
        loss, measures = _total(losses), self.measure.measures
        tables = [torch.cat(column) for column in zip(*statistics, strict=True)]
        estimates, is_ruined = [], []
        for measure, table in zip(measures, tables, strict=True):
            drop, _, high = found = _estimate(measure, table)
            # In the unit of the first output, so that one `max_drop` holds for all.
            scale = self.measure.default_max_drop / measure.default_max_drop
            estimates.append([scale * x for x in found])
            is_ruined.append(measure.is_ruined(drop, high))
        at = max(range(len(measures)), key=lambda n: (is_ruined[n], estimates[n]))
        chief = at if measures[at].default_max_drop == self.measure.default_max_drop else 0
        squares = torch.cat(errors).square()
        return Fidelity(
            error=math.sqrt(float(squares.mean()) if len(squares) else loss),
            agreement=measures[chief].agreement(tables[chief]),
            samples=len(tables[0]),
            kind=measures[chief].name,
            drop=estimates[at][0],
            low=estimates[at][1],
            high=max(high for *_, high in estimates),
            loss=loss,
            worst=measures[at].worst(tables[at].mean(0), len(measures) > 1),
            is_recognised=self.measure.is_recognised,
        )

    def _runs(self, candidate: Runner, count: int | None) -> Iterator[tuple[Outputs | None, _Kept]]:
        for batch, kept in zip(self.batches[:count], self._kept, strict=False):
            outputs = paired(_results(candidate, batch), kept.shapes)
            yield outputs if self.measure.fits(outputs, kept.shapes) else None, kept

    def _each(self, outputs: Outputs, kept: _Kept, method: str) -> list[Tensor]:
        pairs = zip(self.measure.measures, kept.references, strict=True)
        found = (getattr(measure, method)(outputs, reference) for measure, reference in pairs)
        return [x.cpu().double() for x in found]

    def _failure(self) -> Fidelity:
        samples = sum(math.prod(next(iter(kept.shapes.values()))[:1]) for kept in self._kept)
        return Fidelity(math.inf, None, samples, kind=self.measure.name, loss=math.inf)


def _results(network: Runner, batch: Any) -> Outputs:
    """A model that samples draws the same numbers each time."""
    with seeded(0, *gpus_in_use()):
        return results_of(network(batch))


def _observed(original: Runner, batch: Any, parameters: Sequence[str]) -> Observation:
    # A copy, since a model may return a buffer that its next call overwrites.
    outputs = {path: x.clone() for path, x in _results(original, batch).items()}
    return Observation(outputs, named_inputs(batch, parameters))


@torch.no_grad()
def objective_for(
    original: Runner,
    batches: Sequence[Any],
    outputs: str | None,
    model: nn.Module | None,
    has_class_labels: bool = False,
) -> Objective:
    """The measure that a `Judge` with these arguments would have."""
    return _fitted(original, batches, outputs, model, has_class_labels)[0]


def _fitted(
    original: Runner,
    batches: Sequence[Any],
    kind: str | None,
    model: nn.Module | None,
    has_class_labels: bool,
) -> tuple[Objective, list[Observation]]:
    if kind and kind not in MEASURES:
        raise DenseNASError(f"'{kind}' is no kind of output. {suggestion(kind, MEASURES)}")
    parameters = [] if model is None else list(inspect.signature(model.forward).parameters)
    first, samples, size = [], 0, 0
    for batch in batches:
        first.append(seen := _observed(original, batch, parameters))
        samples += max((math.prod(x.shape[:1]) for x in seen.outputs.values()), default=1)
        size += sum(x.nbytes for x in seen.outputs.values())
        if samples >= EVIDENCE_SAMPLES or size >= EVIDENCE_BYTES:
            break
    return Objective(*recognise(first, model, kind, has_class_labels), parameters), first


def _excerpt(seen: Observation, path: TreePath) -> tuple[tuple[Tensor, ...], Tensor]:
    """Some finite values that are not padding: their indices, and themselves."""
    x = torch.atleast_1d(seen.outputs[path])
    where = torch.unravel_index(spread_out(x.numel(), EXCERPT).to(x.device), x.shape)
    counts = x[where].isfinite()
    if (real := real_tokens(seen.inputs, x)) is not None:
        counts &= real[where[:2]]
    where = tuple(index[counts].int() for index in where)
    return where, x[where].float().cpu()


def _total(losses: list[list[Tensor]]) -> float:
    """From each batch's losses for each measure: the sum of the measures' means."""
    total = sum(float(torch.cat(column).mean()) for column in zip(*losses, strict=True))
    return total if math.isfinite(total) else math.inf


def _estimate(measure: Measure[Any], statistics: Tensor) -> tuple[float, float, float]:
    """The drop and its interval, by the Bayesian bootstrap (Rubin, 1981) over the samples."""
    table = measure.pooled(statistics)
    count, drop = len(table), float(measure.drop(table.mean(0)))
    weights = torch.empty(RESAMPLINGS, count, dtype=table.dtype)
    weights.exponential_(generator=torch.Generator().manual_seed(0))
    drops = measure.drop(weights / weights.sum(1, keepdim=True) @ table)
    low, middle, high = drops.quantile(drops.new_tensor([TAIL, 0.5, 1 - TAIL])).tolist()
    if count == 1:
        return drop, min(0, 2 * drop), max(0, 2 * drop)
    wider = 1 + 2.2 / (count - 1)  # as Student's t is than the normal, for few samples
    lowest = 0 if drops.min() >= 0 else -math.inf
    above = math.hypot(wider * (high - middle), measure.unseen(statistics))
    return drop, max(drop - wider * (middle - low), lowest), drop + above
