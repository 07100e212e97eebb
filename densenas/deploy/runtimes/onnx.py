"""ONNX Runtime. A subclass changes the graph in `prepared`, or what runs it in `compiled`."""

import itertools
import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densenas.deploy.onnx_graph import flattened, onnx_graph, session, traced_graph
from densenas.deploy.runtimes.base import REPEATS, Probe, Runtime, Target

Feed = dict[str, np.ndarray]
MOST_VALUES = 2**25
"""Probes share a graph until their inputs and weights have this many values, to bound memory."""


class OnnxRuntime(Runtime):
    name = "onnx"

    def version(self) -> str:
        return __import__("onnxruntime").__version__

    def prepared(self, graph: bytes, feed: Feed) -> bytes:
        """The graph that would be shipped, of a whole network or of probes."""
        return graph

    def compiled(self, graph: bytes, feed: Feed, target: Target) -> Callable[[], object]:
        runtime = session(graph, target.device.type, one_size=True)
        read = {given.name: feed[given.name] for given in runtime.get_inputs()}
        return lambda: runtime.run(None, read)

    @torch.no_grad()
    def runner(self, network: nn.Module, inputs: Any, target: Target) -> Callable[[], object]:
        flat = flattened(network, inputs, _precision(target))
        example = list(flat.inputs.values())
        try:  # ten times as quick to make
            outputs = flat.output_names(flat.structured(*map(Tensor.clone, example)))
            graph = traced_graph(flat, example, {name: [] for name in flat.inputs}, outputs)
        except Exception:
            graph = onnx_graph(flat, free_batch=False)
        feed = {name: x.contiguous().numpy() for name, x in flat.inputs.items()}
        return self.compiled(self.prepared(graph, feed), feed, target)

    def time_layers(self, probes: list[Probe], target: Target) -> list[float]:
        sizes = (math.prod(probe.input_shape) + math.prod(probe.weight_shape) for probe in probes)
        groups: dict[int, list[Probe]] = defaultdict(list)
        for probe, total in zip(probes, itertools.accumulate(sizes), strict=True):
            groups[total // MOST_VALUES].append(probe)
        return [seconds for some in groups.values() for seconds in self.profile(some, target)]

    def profile(self, probes: list[Probe], target: Target) -> list[float]:
        """By the runtime's profiler, which tells a layer from the changes of layout around it."""
        graph, feed = probe_graph(probes, target)
        with tempfile.TemporaryDirectory() as folder:
            graph, file = self.prepared(graph, feed), Path(folder, "profile")
            runtime = session(graph, target.device.type, one_size=True, profile=file)
            for _ in range(1 + REPEATS):
                runtime.run(None, feed)
            events = json.loads(Path(runtime.end_profiling()).read_bytes())
        times: dict[int, list[float]] = defaultdict(list)
        for event in events:
            if event["name"].startswith("probe_") and event["name"].endswith("_kernel_time"):
                times[int(event["name"].split("_")[1])].append(max(event["dur"], 1) / 1e6)
        return [min(times[number]) for number in range(len(probes))]


def _precision(target: Target) -> torch.dtype:
    """As `export` writes it: ONNX Runtime has no bfloat16 or float64 for most layers."""
    return torch.float16 if target.precision == torch.float16 else torch.float32


def probe_graph(probes: list[Probe], target: Target) -> tuple[bytes, Feed]:
    """The layers side by side, as the nodes `probe_0_`, `probe_1_` and so on."""
    from onnx import helper, numpy_helper

    nodes, weights, feed = [], [], {}
    dtype = torch.empty(0, dtype=_precision(target)).numpy().dtype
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
