"""ONNX Runtime. A subclass changes the graph in `prepared`, or what runs it in `compiled`."""

import itertools
import json
import math
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densenas.deploy.flat_model import Feed, as_feed
from densenas.deploy.onnx_graph import (
    flattened,
    onnx_graph,
    require_onnx,
    run,
    session,
    traced_graph,
)
from densenas.deploy.runtimes.base import REPEATS, Probe, Runtime, Target
from densenas.errors import DenseNASError, is_out_of_memory

_CUDA = "CUDAExecutionProvider"
MOST_VALUES = 2**25
"""Probes share a graph until their inputs and weights have this many values, to bound memory."""


class OnnxRuntime(Runtime):
    name, title = "onnx", "ONNX Runtime"
    compiles_graphs = True
    rounds_outputs = True
    """Whether its integer convolutions must write integers."""

    def version(self) -> str:
        return __import__("onnxruntime").__version__

    def prepared(self, graph: bytes, feed: Feed) -> bytes:
        """The graph that would be shipped, of a whole network or of probes."""
        return graph

    def loaded(self, graph: bytes) -> Callable[[Feed], list[np.ndarray]]:
        """For any size that the graph takes, on the CPU."""
        runtime = session(graph)
        return lambda feed: runtime.run(None, {x.name: feed[x.name] for x in runtime.get_inputs()})

    def compiled(self, graph: bytes, feed: Feed, target: Target) -> Callable[[], object]:
        runtime = _timed_session(graph, target)
        read = {given.name: feed[given.name] for given in runtime.get_inputs()}
        return lambda: runtime.run(None, read)

    @torch.no_grad()
    def runner(self, network: nn.Module, inputs: Any, target: Target) -> Callable[[], object]:
        is_half = target.precision == torch.float16  # it has no bfloat16 for most layers
        flat = flattened(network, inputs, torch.float16 if is_half else torch.float32)
        example, fixed = list(flat.inputs.values()), {name: list[int]() for name in flat.inputs}
        try:  # ten times as quick to make
            graph = traced_graph(flat, example, fixed, flat.output_names(example))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            graph = onnx_graph(flat, free_batch=False)
        feed = as_feed(flat.inputs)
        return self.compiled(self.prepared(graph, feed), feed, target)

    def time_layers(self, probes: list[Probe], target: Target) -> list[float]:
        if target.device.type == "cuda":  # where the profiler would time only the launches
            return [self.time_alone(probe, target) for probe in probes]
        sizes = (math.prod(probe.input_shape) + math.prod(probe.weight_shape) for probe in probes)
        groups: dict[int, list[Probe]] = defaultdict(list)
        for probe, total in zip(probes, itertools.accumulate(sizes), strict=True):
            groups[total // MOST_VALUES].append(probe)
        return [seconds for some in groups.values() for seconds in self.profile(some, target)]

    def time_alone(self, probe: Probe, target: Target) -> float:
        """By the clock, with its input and its output left on the device."""
        from onnxruntime import OrtValue

        graph, feed = probe_graph([probe], target)
        runtime = _timed_session(self.prepared(graph, feed), target)
        binding, where = runtime.io_binding(), (target.device.type, target.device.index or 0)
        values = {name: OrtValue.ortvalue_from_numpy(x, *where) for name, x in feed.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output(runtime.get_outputs()[0].name, *where)

        def run_and_wait() -> None:
            runtime.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return min(timeit.repeat(run_and_wait, number=1, repeat=1 + REPEATS))

    def profile(self, probes: list[Probe], target: Target) -> list[float]:
        """By the runtime's profiler, which tells a layer from the changes of layout around it."""
        graph, feed = probe_graph(probes, target)
        with tempfile.TemporaryDirectory() as folder:
            profiler = {"enable_profiling": True, "profile_file_prefix": f"{folder}/profile"}
            runtime = _timed_session(self.prepared(graph, feed), target, **profiler)
            for _ in range(1 + REPEATS):
                runtime.run(None, feed)
            events = json.loads(Path(runtime.end_profiling()).read_bytes())
        times: dict[int, list[float]] = defaultdict(list)
        for event in events:
            if event["name"].startswith("probe_") and event["name"].endswith("_kernel_time"):
                times[int(event["name"].split("_")[1])].append(max(event["dur"], 1) / 1e6)
        return [min(times[number]) for number in range(len(probes))]


@torch.no_grad()
def in_onnx_runtime(
    model: nn.Module, example: Tensor, check: Tensor
) -> Callable[[np.ndarray], np.ndarray] | None:
    """`model` as a function of a 1×C×H×W array, if it then gives the same for `check`.

    On a CPU that is about twice as fast as PyTorch. It is traced, since `export` would spend more
    seconds than a photograph saves.
    """
    with suppress(Exception):  # The model is anyone's, and PyTorch still runs it.
        require_onnx()
        # The exporter would take a bare graph module for a script.
        graph = traced_graph(nn.Sequential(model).eval(), [example], {"input": [2, 3]}, ["output"])
        runtime = session(graph)
        (output,) = run(runtime, {"input": check})
        if output.allclose(model(check.clone()), rtol=0, atol=1e-4):
            return lambda images: runtime.run(None, {"input": images})[0]
    return None


def _timed_session(graph: bytes, target: Target, **settings: Any) -> Any:
    """ONNX Runtime falls back to the CPU with no error, as when CUDA's libraries do not load."""
    settings |= {"intra_op_num_threads": target.threads, "enable_mem_pattern": True}
    if target.device.type != "cuda":
        return session(graph, **settings)
    runtime = session(graph, _CUDA, **settings)
    if target.device.index:
        runtime.set_providers([(_CUDA, {"device_id": target.device.index})])
    if _CUDA not in runtime.get_providers():
        raise DenseNASError(
            "ONNX Runtime cannot start CUDA, and would time the CPU in its place. Mend "
            'onnxruntime-gpu, or give target_device="cpu".'
        )
    runtime.disable_fallback()
    return runtime


def probe_graph(probes: list[Probe], target: Target) -> tuple[bytes, Feed]:
    """The layers side by side, as the nodes `probe_0_`, `probe_1_` and so on."""
    from onnx import helper, numpy_helper

    nodes, weights, feed = [], [], {}
    # On a CPU it casts around a float16 layer, which then runs in float32.
    is_half = target.precision == torch.float16 and target.device.type == "cuda"
    dtype = np.dtype(np.float16 if is_half else np.float32)
    for number, probe in enumerate(probes):
        x, weight, y = (f"{role}_{number}_" for role in ("x", "weight", "probe"))
        shape = probe.weight_shape if probe.sides else probe.weight_shape[::-1]
        weights.append(numpy_helper.from_array(np.full(shape, 1 + number, dtype), weight))
        feed[x] = np.ones(probe.input_shape, dtype)
        options: Any = {"strides": probe.strides, "pads": 2 * probe.padding, "group": probe.groups}
        kind = ("ConvTranspose" if probe.is_transposed else "Conv") if probe.sides else "MatMul"
        nodes.append(helper.make_node(kind, [x, weight], [y], y, **options if probe.sides else {}))
    element = helper.np_dtype_to_tensor_dtype(dtype)
    inputs = [helper.make_tensor_value_info(name, element, x.shape) for name, x in feed.items()]
    outputs = [helper.make_tensor_value_info(node.name, element, None) for node in nodes]
    graph = helper.make_graph(nodes, "probes", inputs, outputs, weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    return model.SerializeToString(), feed
