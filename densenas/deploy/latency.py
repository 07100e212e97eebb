"""Measured latency, always beside that of the dense network."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from densenas.deploy.folding import fold_scales
from densenas.deploy.inference import filled
from densenas.deploy.onnx_graph import flattened, onnx_graph, require_onnx, session, traced_graph
from densenas.errors import DenseNASError
from densenas.graph.copying import copied
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import MemoryFormat, call, placed_like

Runtime = Literal["torch", "onnx"]
MOST_ROUNDS = 200
SECONDS = 1.5


@dataclass(frozen=True)
class Timing:
    seconds: float
    dense_seconds: float

    @property
    def speed_up(self) -> float:
        return self.dense_seconds / self.seconds


class Stopwatch:
    """Times networks in turns with `dense`, so that a busy machine slows both alike."""

    def __init__(
        self, dense: nn.Module, example: Any, runtime: Runtime, size: str | None = None
    ) -> None:
        self.runtime, self.device = runtime, next(dense.parameters()).device
        self.inputs = placed_like(dense, sized(example, size))
        self._dense = self._runner(dense)

    def dense_timing(self) -> Timing:
        seconds = side_by_side(self._dense, self._dense).dense_seconds
        return Timing(seconds, seconds)

    def time(self, network: nn.Module) -> Timing:
        return side_by_side(self._runner(network), self._dense)

    def _runner(self, network: nn.Module) -> Callable[[], object]:
        if self.runtime == "onnx":
            return onnx_runner(network, self.inputs)
        return torch_runner(network, self.inputs)


def side_by_side(
    candidate: Callable[[], object], dense: Callable[[], object], rounds: int = 7
) -> Timing:
    """The median ratio of at least `rounds` pairs, and of more where they are quick."""

    def seconds(run: Callable[[], object]) -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    candidate(), dense()
    pairs: list[tuple[float, float]] = []
    while len(pairs) < rounds or (len(pairs) < MOST_ROUNDS and sum(map(sum, pairs)) < SECONDS):
        pairs.append((seconds(candidate), seconds(dense)))
    dense_seconds = statistics.median(whole for _, whole in pairs)
    return Timing(dense_seconds * statistics.median(a / b for a, b in pairs), dense_seconds)


def sized(example: Any, size: str | None) -> Any:
    """Real inputs like `example`, with the last axes of each picture or sequence set to `size`."""
    sides = [int(side) for side in reversed(size.split("x"))] if size else []

    def fits(x: Tensor) -> bool:
        return bool(sides) and x.ndim == len(sides) + (2 if x.is_floating_point() else 1)

    def resized(x: Tensor) -> Tensor:
        for axis, side in enumerate(sides if fits(x) else [], start=-len(sides)):
            x = x.index_select(axis, torch.arange(side, device=x.device) % x.shape[axis])
        return x

    given = list(tensors(example).values())
    if sides and not any(map(fits, given)):
        shape = tuple(given[0].shape)
        raise DenseNASError(f"The size {size} does not fit this model's input, which is {shape}.")
    return map_tensors(resized, filled(example))


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def torch_runner(network: nn.Module, inputs: Any) -> Callable[[], object]:
    network = fold_scales(copied(network).eval())
    inputs = MemoryFormat(network, inputs, modes=[False])(inputs)
    device = next(network.parameters()).device

    @torch.inference_mode()
    def run() -> object:
        output = call(network, inputs)
        synchronise(device)
        return output

    return run


@torch.no_grad()
def onnx_runner(network: nn.Module, inputs: Any) -> Callable[[], object]:
    require_onnx()
    flat = flattened(network, inputs)
    example = list(flat.inputs.values())
    try:  # ten times as quick to make
        outputs = flat.output_names(flat.structured(*map(Tensor.clone, example)))
        graph = traced_graph(flat, example, {name: [] for name in flat.inputs}, outputs)
    except Exception:
        graph = onnx_graph(flat, free_batch=False)
    runtime = session(graph, next(network.parameters()).device.type, one_size=True)
    feed = {own.name: flat.inputs[own.name].contiguous().numpy() for own in runtime.get_inputs()}
    return lambda: runtime.run(None, feed)
