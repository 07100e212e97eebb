"""Measured latency, always beside that of the dense network."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from densenas.deploy.inference import filled
from densenas.deploy.runtimes.base import Target
from densenas.errors import DenseNASError
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import resized

MOST_ROUNDS = 200
SECONDS = 1.5
CLEARLY = 1.03
"""A smaller ratio of times may be the clock's noise."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    dense_seconds: float

    @property
    def speed_up(self) -> float:
        return self.dense_seconds / self.seconds


class Stopwatch:
    """Times networks in turns with `dense`, so that a busy machine slows both alike."""

    def __init__(self, dense: nn.Module, example: Any, target: Target) -> None:
        self.target, self.inputs = target, sized(example, target.input_size)
        self._dense = target.runtime.runner(dense, self.inputs, target)

    def dense_timing(self) -> Timing:
        seconds = side_by_side(self._dense, self._dense).dense_seconds
        return Timing(seconds, seconds)

    def time(self, network: nn.Module) -> Timing:
        runner = self.target.runtime.runner(network, self.inputs, self.target)
        return side_by_side(runner, self._dense)


def side_by_side(
    candidate: Callable[[], object],
    dense: Callable[[], object],
    rounds: int = 7,
    least: float = SECONDS,
) -> Timing:
    """The median ratio of at least `rounds` pairs, and of more until `least` seconds."""

    def seconds(run: Callable[[], object]) -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    candidate(), dense()
    pairs: list[tuple[float, float]] = []
    while len(pairs) < rounds or (len(pairs) < MOST_ROUNDS and sum(map(sum, pairs)) < least):
        pairs.append((seconds(candidate), seconds(dense)))
    dense_seconds = statistics.median(whole for _, whole in pairs)
    return Timing(dense_seconds * statistics.median(a / b for a, b in pairs), dense_seconds)


def sized(example: Any, size: str | None) -> Any:
    """Real inputs like `example`, with the last axes of each picture or sequence set to `size`."""
    sides = [int(side) for side in reversed(size.split("x"))] if size else []

    def fits(x: Tensor) -> bool:
        return bool(sides) and x.ndim == len(sides) + (2 if x.is_floating_point() else 1)

    given = list(tensors(example).values())
    if len(sides) == 1 and not any(map(fits, given)):  # a square picture
        sides *= 2
    if sides and not any(map(fits, given)):
        shape = tuple(given[0].shape)
        raise DenseNASError(f"The size {size} does not fit this model's input, which is {shape}.")
    axes = dict(enumerate(sides, start=-len(sides)))
    return map_tensors(lambda x: resized(x, axes) if fits(x) else x, filled(example))
