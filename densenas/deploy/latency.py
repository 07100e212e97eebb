"""Measured latency, always beside that of the dense network."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from densenas.deploy.folding import fold_scales
from densenas.deploy.onnx_graph import flattened, onnx_graph
from densenas.errors import DenseNASError
from densenas.graph.running import Layout, placed_like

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
        self, dense: nn.Module, example: tuple[Any, ...], runtime: Runtime, size: str | None = None
    ) -> None:
        self.runtime = runtime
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


def sized(example: tuple[Any, ...], size: str | None) -> tuple[Any, ...]:
    """Real inputs like `example`, with the last axes of each picture set to `size`."""
    sides = [int(side) for side in reversed(size.split("x"))] if size else []
    tensors = [leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]
    if sides and not any(tensor.ndim == len(sides) + 2 for tensor in tensors):
        shape = tuple(tensors[0].shape)
        raise DenseNASError(f"The size {size} does not fit this model's input, which is {shape}.")

    def real(x: Tensor) -> Tensor:
        shape = (*x.shape[:2], *sides) if sides and x.ndim == len(sides) + 2 else x.shape
        if shape == x.shape and not x.is_meta:
            return x
        return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(x.dtype)

    return tree_map_only(Tensor, real, example)


def torch_runner(network: nn.Module, inputs: tuple[Any, ...]) -> Callable[[], object]:
    network = fold_scales(copy.deepcopy(network).eval())
    inputs = Layout(network, inputs)(inputs)
    device = next(network.parameters()).device

    @torch.inference_mode()
    def run() -> object:
        output = network(*inputs)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return output

    return run


def onnx_runner(network: nn.Module, inputs: tuple[Any, ...]) -> Callable[[], object]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(onnx_graph(flattened(network, inputs), False))
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # An idle session that spins would take the cores from the one being timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        on_gpu = next(network.parameters()).is_cuda
        provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise DenseNASError(
                "This ONNX Runtime has no CUDA. Install onnxruntime-gpu, or use the CPU."
            )
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options, [provider])
    tensors = [leaf.cpu() for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    arrays = [(x.float() if x.is_floating_point() else x).contiguous().numpy() for x in tensors]
    feed = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feed)
