"""Checks a shrunk network against the masked original, and finds the moves at fault if not."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import first_line, is_out_of_memory
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.network import DependencyGroup
from densenas.graph.running import (
    call,
    devices_of,
    full_precision,
    mode,
    resized,
    seeded,
)
from densenas.graph.tape import buffers_restored, results_of
from densenas.graph.token_merging import unmerged
from densenas.graph.trials import guarded
from densenas.quality.outputs import outputs_of
from densenas.shrinking.apply.masks import Fits, Masked, unrepaired
from densenas.shrinking.apply.original import Original
from densenas.shrinking.calibration.memory import release_free_memory
from densenas.shrinking.calibration.samples import CalibrationSet
from densenas.shrinking.search.plan import Plan
from densenas.space.genotype import Genotype

TOLERANCE, HALF_TOLERANCE = 2e-3, 3e-2
"""Relative. They pass sums in another order, in 32 bits and in 16, and no missing channel."""
Suspect = DependencyGroup | str
"""A group that was narrowed, or a layer that was given another form."""


class Mismatch(Exception):
    """The shrunk network runs, but computes something else."""


class Checker:
    @torch.no_grad()
    def __init__(self, original: Original, calibration: CalibrationSet) -> None:
        self.original, self.barred = original, dict[Suspect, str]()
        """What was found to break the model, and how."""
        one = calibration.few(1)
        others = (other for other in _resized(one) if calibration.runs(other))
        self._trials = [original.inputs, next(others, one)]

    def passed(self, plan: Plan) -> tuple[Genotype, nn.Module] | None:
        """The plan's genotype and its unrepaired network. Else None, and more is `barred`."""
        try:
            return self._tried(plan)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            found = _faults(plan, self._problem)
            if not found.keys() - self.barred.keys():
                raise
            self.barred |= found
            return None

    def _tried(self, plan: Plan) -> tuple[Genotype, nn.Module]:
        release_free_memory()
        with guarded():
            genotype, fits = self.original.genotype(plan), unrepaired(plan)
            network = self.original.built(plan, genotype, fits, working=True)
            with unmerged(network):  # a rounding could change which tokens merge
                _check(network, plan, fits, self._trials)
        return genotype, network

    def _problem(self, plan: Plan) -> str | None:
        try:
            self._tried(plan)
        except Mismatch as error:
            return str(error)
        except Exception as error:  # the model's own code may raise anything
            if is_out_of_memory(error):
                raise
            return f"the model raises {first_line(error)}"
        return None


def _resized(inputs: Any) -> Iterator[Any]:
    first = max(tensors(inputs).values(), key=Tensor.numel)
    for dim in [first.ndim - 1, 1] if first.ndim > 2 else [1] * (first.ndim == 2):
        size = first.shape[dim]
        for new in (new for new in (size - 1, size + size // 2, 2 * size) if new > 1):
            yield map_tensors(partial(_stretched, dim, size, new), inputs)


def _stretched(dim: int, old: int, new: int, x: Tensor) -> Tensor:
    return resized(x, {dim: new}) if x.shape[dim : dim + 1] == (old,) else x


@torch.no_grad()
def _check(small: nn.Module, plan: Plan, fits: Fits, trials: list[Any]) -> None:
    """Raises whatever goes wrong. In training mode, where dropout differs, it compares shapes."""
    network = plan.network
    tolerance = HALF_TOLERANCE if network.tape.has_half else TOLERANCE
    with full_precision(), mode(small, training=False):
        for inputs in trials:
            with seeded(0, *devices_of(small)):
                expected = outputs_of(Masked(plan, fits).run(map_tensors(Tensor.clone, inputs)))
            with seeded(0, *devices_of(small)):
                found = outputs_of(call(small, map_tensors(Tensor.clone, inputs)))
            if any(_differs(found[path], x, tolerance) for path, x in expected.items()):
                raise Mismatch("the model computes something else")
            del expected, found
    for tape in network.tapes[1:]:
        with buffers_restored(small), mode(small, training=True), seeded(0, *devices_of(small)):
            results = results_of(call(small, map_tensors(Tensor.clone, trials[0])))
        if [tuple(x.shape) for x in results.values()] != [value.shape for value in tape.results]:
            raise Mismatch("the model returns other shapes in training")


def _differs(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    """In parts, since a language model's logits in double precision outweigh the model."""
    if ours.shape != theirs.shape:
        return True
    error = size = 0.0
    for pair in zip(ours.flatten().split(2**22), theirs.flatten().split(2**22), strict=True):
        a, b = (x.cpu().double().nan_to_num(0, 0, 0) for x in pair)
        error, size = error + float((a - b).square().sum()), size + float(b.square().sum())
    return error**0.5 > tolerance * size**0.5 + 1e-12


def _faults(plan: Plan, problem: Callable[[Plan], str | None]) -> dict[Suspect, str]:
    """The moves of `plan` that cause a `problem`, found by halving."""
    narrowed = [g for g in plan.network.dependency_groups if not plan.keep[g.units].all()]

    def search(suspects: list[Suspect]) -> dict[Suspect, str]:
        if (reason := problem(_only(plan, suspects))) is None:
            return {}
        half = len(suspects) // 2
        found = search(suspects[:half]) | search(suspects[half:]) if half else {}
        return found or dict.fromkeys(suspects, reason)

    return search([*narrowed, *filter(plan.forms.__contains__, plan.network.layers)])


def _only(plan: Plan, suspects: list[Suspect]) -> Plan:
    part = Plan.dense(plan.network)
    for suspect in suspects:
        if isinstance(suspect, DependencyGroup):
            part.keep[suspect.units] = plan.keep[suspect.units]
    part.forms = {name: form for name, form in plan.forms.items() if name in suspects}
    return part
