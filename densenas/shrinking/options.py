"""The ways to thin one junction that are worth considering, each with the loss that it adds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from densenas.shrinking.sensitivity import Sensitivity
from densenas.space.genotype import STATES, State, States
from densenas.space.junction import Junction


@dataclass(frozen=True)
class Option:
    states: States
    loss: float


def options(
    junction: Junction, sensitivity: Sensitivity, cost: Callable[[States], int]
) -> list[Option]:
    """Walks from dense to one connection, each time by the least loss for the cost saved.

    Every move that is weighed on the way is an option if nothing cheaper loses less. So is each
    source alone, since that is what lets the layers behind the others fall away.
    """
    surgeon = _Surgeon(junction, sensitivity)
    alone = list(surgeon.single_connections())
    walked, weighed = [surgeon.current], []
    while moves := surgeon.moves():
        here = surgeon.current
        weighed += moves
        best = min(
            moves, key=lambda o: (o.loss - here.loss) / max(cost(here.states) - cost(o.states), 1)
        )
        surgeon.take(best)
        walked.append(best)
    efficient, least = [], math.inf
    for option in sorted([*walked, *weighed, *alone], key=lambda o: (cost(o.states), o.loss)):
        if option.loss < least:
            efficient.append(option)
            least = option.loss
    return list({tuple(o.states.values()): o for o in [*walked, *efficient, *alone]}.values())


class _Surgeon:
    """Optimal Brain Surgeon on groups of features (Hassibi and Stork, 1993)."""

    def __init__(self, junction: Junction, sensitivity: Sensitivity) -> None:
        self.names = list(junction.sources)
        self.thinner: list[State] = ["pointwise", "cut"] if junction.has_pointwise else ["cut"]
        self.groups = sensitivity.features.groups
        self.covariance = sensitivity.covariance
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(self.covariance))
        values, vectors = torch.linalg.eigh(sensitivity.curvature)
        # With G's root folded in, a loss is a plain sum of squares.
        root = values.clamp_min(0).sqrt()[:, None] * vectors.T
        self.weight = root @ sensitivity.features.weight.cpu().double()
        self.current = Option(dict.fromkeys(self.names, "full"), 0.0)

    def single_connections(self) -> Iterator[Option]:
        cross = self.weight @ self.covariance
        everything = float((cross * self.weight).sum())
        for name in self.names:
            for state in STATES[: len(self.thinner)]:
                kept = self._features(name, state, "cut")
                explained = _quadratic(cross[:, kept], self.covariance[kept][:, kept])
                states: States = {other: state if other == name else "cut" for other in self.names}
                yield Option(states, max(everything - explained, 0.0))

    def moves(self) -> list[Option]:
        states = self.current.states
        kept = [name for name in self.names if states[name] != "cut"]
        moves = []
        for name in kept:
            for state in self.thinner:
                if state != states[name] and (state != "cut" or len(kept) > 1):
                    gone = self._features(name, states[name], state)
                    loss = _quadratic(self.weight[:, gone], self.inverse[gone[:, None], gone])
                    moves.append(Option(states | {name: state}, self.current.loss + loss))
        return moves

    def take(self, move: Option) -> None:
        (name,) = [name for name in self.names if move.states[name] != self.current.states[name]]
        gone = self._features(name, self.current.states[name], move.states[name])
        rows = self.inverse[gone]
        update = torch.linalg.solve(rows[:, gone], rows)
        self.weight.addmm_(self.weight[:, gone], update, alpha=-1)
        self.inverse.addmm_(rows.T, update, alpha=-1)
        self.current = move

    def _features(self, name: str, before: State, after: State) -> Tensor:
        """The features that a source has in one state and lacks in the other."""
        source = self.names.index(name)
        spans = [self.groups[source, "centre"]] if after == "cut" else []
        if before == "full" and (source, "outer") in self.groups:
            spans.append(self.groups[source, "outer"])
        return torch.cat(spans)


def _quadratic(rows: Tensor, matrix: Tensor) -> float:
    """tr(rows · matrix⁻¹ · rowsᵀ)"""
    return float((rows.T * torch.linalg.solve(matrix, rows.T)).sum())
