"""Checks a shrunk network against the masked original, and finds the moves at fault if not."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import first_line
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.network import Family
from densenas.graph.running import call, devices_of, mode, quiet_trial, seeded
from densenas.graph.tape import buffers_restored, results_of
from densenas.shrinking.apply.masks import Fits, Masked, unrepaired
from densenas.shrinking.apply.original import Original
from densenas.shrinking.calibration.samples import CalibrationSet
from densenas.shrinking.fidelity import outputs_of
from densenas.shrinking.search.plan import Plan
from densenas.space.genotype import Genotype

TOLERANCE = 2e-3
Suspect = Family | str
"""A family that was narrowed, or a layer that was given another form."""


class Mismatch(Exception):
    """The shrunk network runs, but computes something else."""


class Checker:
    @torch.no_grad()
    def __init__(self, original: Original, calibration: CalibrationSet) -> None:
        self.original, self.barred = original, dict[Suspect, str]()
        """What was found to break the model, and how."""
        one = calibration.few(1)
        others = (own for own in _resized(one) if calibration.runs(own))
        self._trials = [original.inputs, next(others, one)]

    def passed(self, plan: Plan) -> tuple[Genotype, nn.Module] | None:
        """The plan's genotype and its unrepaired network. Else None, and more is `barred`."""
        try:
            return self._tried(plan)
        except Exception:
            found = _faults(plan, self._problem)
            if not found.keys() - self.barred.keys():
                raise
            self.barred |= found
            return None

    def _tried(self, plan: Plan) -> tuple[Genotype, nn.Module]:
        with quiet_trial():
            genotype, fits = self.original.genotype(plan), unrepaired(plan)
            network = self.original.built(plan, genotype, fits, working=True)
            _check(network, plan, fits, self._trials)
        return genotype, network

    def _problem(self, plan: Plan) -> str | None:
        try:
            self._tried(plan)
        except Mismatch as error:
            return str(error)
        except Exception as error:  # the model's own code may raise anything
            return f"the model raises {first_line(error)}"
        return None


def _resized(inputs: Any) -> Iterator[Any]:
    first = max(tensors(inputs).values(), key=Tensor.numel)
    for dim in [first.ndim - 1, 1] if first.ndim > 2 else [1] * (first.ndim == 2):
        size = first.shape[dim]
        for new in (size - 1, size + size // 2, 2 * size):
            index = torch.arange(new) % size

            def stretched(
                x: Tensor, dim: int = dim, size: int = size, index: Tensor = index
            ) -> Tensor:
                return (
                    x.index_select(dim, index.to(x.device))
                    if x.shape[dim : dim + 1] == (size,)
                    else x
                )

            if new > 1:
                yield map_tensors(stretched, inputs)


@torch.no_grad()
def _check(small: nn.Module, plan: Plan, fits: Fits, trials: list[Any]) -> None:
    """Raises whatever goes wrong. In training mode, where dropout differs, it compares shapes."""
    network = plan.network
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), mode(small, training=False):
        for inputs in trials:
            with seeded(0, *devices_of(small)):
                expected = outputs_of(Masked(plan, fits).run(map_tensors(Tensor.clone, inputs)))
            with seeded(0, *devices_of(small)):
                found = outputs_of(call(small, map_tensors(Tensor.clone, inputs)))
            for path, wanted in expected.items():
                ours, theirs = (x.nan_to_num(0, 0, 0).double() for x in (found[path], wanted))
                if (
                    ours.shape != theirs.shape
                    or (ours - theirs).norm() > TOLERANCE * theirs.norm() + 1e-12
                ):
                    raise Mismatch("the model computes something else")
    for tape in network.tapes[1:]:
        with buffers_restored(small), mode(small, training=True), seeded(0, *devices_of(small)):
            results = results_of(call(small, map_tensors(Tensor.clone, trials[0])))
        if [tuple(x.shape) for x in results.values()] != [value.shape for value in tape.results]:
            raise Mismatch("the model returns other shapes in training")


def _faults(plan: Plan, problem: Callable[[Plan], str | None]) -> dict[Suspect, str]:
    """The moves of `plan` that cause a `problem`, found by halving."""
    narrowed = [own for own in plan.network.families if not plan.keep[own.units].all()]
    reformed = [
        name for name in plan.network.layers if name in {*plan.states, *plan.ranks, *plan.branches}
    ]

    def search(suspects: list[Suspect]) -> dict[Suspect, str]:
        if (reason := problem(_only(plan, suspects))) is None:
            return {}
        half = len(suspects) // 2
        found = search(suspects[:half]) | search(suspects[half:]) if half else {}
        return found or dict.fromkeys(suspects, reason)

    return search([*narrowed, *reformed])


def _only(plan: Plan, suspects: list[Suspect]) -> Plan:
    part = Plan.dense(plan.network)
    for suspect in suspects:
        if isinstance(suspect, Family):
            part.keep[suspect.units] = plan.keep[suspect.units]
    part.states = {name: own for name, own in plan.states.items() if name in suspects}
    part.ranks = {name: own for name, own in plan.ranks.items() if name in suspects}
    part.branches = {name for name in plan.branches if name in suspects}
    return part
