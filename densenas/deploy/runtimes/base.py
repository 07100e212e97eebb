"""Where a result will run. That need not be the device that calibrates."""

from __future__ import annotations

import json
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from densenas.digests import text_digest
from densenas.files import cache_folder, write_text

REPEATS = 5
"""A single layer's time is the least of so many runs."""


@dataclass(frozen=True)
class Target:
    runtime: Runtime
    device: torch.device
    precision: torch.dtype = torch.float32
    input_size: str | None = None
    """Such as `640x360`. Without it, that of the example."""
    threads: int = field(default_factory=torch.get_num_threads)
    """For a runtime other than PyTorch itself."""

    def layer_seconds(self, probes: Collection[Probe]) -> dict[Probe, float]:
        """Cached for each machine, device, runtime, precision and number of threads."""
        is_cuda, runtime = self.device.type == "cuda", self.runtime
        device = torch.cuda.get_device_name(self.device) if is_cuda else self.device.type
        machine = [platform.node(), torch.backends.cpu.get_cpu_capability(), device]
        key = [*machine, runtime.version(), str(self.precision), str(self.threads)]
        path = cache_folder() / "timings" / f"{runtime.name}-{text_digest(key)[:16]}.json"
        known: dict[str, float] = {}
        with suppress(OSError, ValueError):
            known = json.loads(path.read_bytes())
        if missing := sorted(probe for probe in probes if repr(probe) not in known):
            known |= dict(zip(map(repr, missing), runtime.time_layers(missing, self), strict=True))
            with suppress(OSError):  # a cache that cannot be written only costs time
                write_text(path, json.dumps(known))
        return {probe: known[repr(probe)] for probe in probes}


class Runtime(ABC):
    name: str
    compiles_graphs = False
    """Whether it runs an exported graph, whose operations are fused and rewritten."""

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def runner(self, network: nn.Module, inputs: Any, target: Target) -> Callable[[], object]:
        """Runs a copy of `network` once, and returns when the device is done."""

    @abstractmethod
    def time_layers(self, probes: list[Probe], target: Target) -> list[float]:
        """The seconds of each."""


class Probe(NamedTuple):
    """A convolution or, with no sides, a linear layer."""

    rows: int
    sides: tuple[int, ...]
    inputs: int
    """Of one group."""
    outputs: int
    groups: int
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    is_transposed: bool

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.rows, self.inputs * self.groups, *self.sides)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.is_transposed:
            return (self.inputs * self.groups, self.outputs // self.groups, *self.kernel)
        return (self.outputs, self.inputs, *self.kernel)

    @property
    def padding(self) -> list[int]:
        return [size // 2 for size in self.kernel]
