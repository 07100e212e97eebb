"""The time of single layers in a runtime, kept between calls."""

import json
import math
import platform
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from densenas.deploy.latency import Runtime, synchronise
from densenas.deploy.onnx_graph import session
from densenas.digests import text_digest
from densenas.files import cache_folder, write_text

REPEATS = 5
MOST_VALUES = 2**25
"""Probes share an ONNX graph until their inputs and weights have this many values."""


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


def probe_seconds(
    probes: Collection[Probe], runtime: Runtime, device: torch.device
) -> dict[Probe, float]:
    path, known = _cache(runtime, device), dict[str, float]()
    with suppress(OSError, ValueError):
        known = json.loads(path.read_bytes())
    if missing := sorted(probe for probe in probes if repr(probe) not in known):
        if runtime == "onnx":
            seconds = [each for some in _by_memory(missing) for each in _in_onnx(some, device)]
        else:
            seconds = [_in_torch(probe, device) for probe in missing]
        known |= dict(zip(map(repr, missing), seconds, strict=True))
        with suppress(OSError):  # a cache that cannot be written only costs time
            write_text(path, json.dumps(known))
    return {probe: known[repr(probe)] for probe in probes}


def _cache(runtime: Runtime, device: torch.device) -> Path:
    """Timings hold for one machine, device, runtime and number of threads."""
    library = __import__("onnxruntime") if runtime == "onnx" else torch
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    machine = [platform.node(), torch.backends.cpu.get_cpu_capability(), name]
    key = text_digest([*machine, library.__version__, str(torch.get_num_threads())])
    return cache_folder() / "timings" / f"{runtime}-{key[:16]}.json"


@torch.inference_mode()
def _in_torch(probe: Probe, device: torch.device) -> float:
    x, weight = (
        torch.ones(shape, device=device) for shape in (probe.input_shape, probe.weight_shape)
    )
    function, options = functional.linear, dict[str, Any]()
    if probe.sides:
        function = getattr(
            functional, f"conv{'_transpose' * probe.is_transposed}{len(probe.sides)}d"
        )
        options = {"stride": probe.strides, "padding": probe.padding, "groups": probe.groups}
    if len(probe.sides) == 2:
        x = x.contiguous(memory_format=torch.channels_last)
    times = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        function(x, weight, **options)
        synchronise(device)
        times.append(time.perf_counter() - started)
    return min(times)


def _by_memory(probes: list[Probe]) -> list[list[Probe]]:
    groups: dict[int, list[Probe]] = defaultdict(list)
    total = 0
    for probe in probes:
        total += math.prod(probe.input_shape) + math.prod(probe.weight_shape)
        groups[total // MOST_VALUES].append(probe)
    return list(groups.values())


def _in_onnx(probes: list[Probe], device: torch.device) -> list[float]:
    """By the runtime's profiler, which tells a layer from the changes of layout around it."""
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights, feed = [], [], {}
    for number, probe in enumerate(probes):
        x, weight, y = (f"{role}_{number}_" for role in ("x", "weight", "probe"))
        shape = probe.weight_shape if probe.sides else probe.weight_shape[::-1]
        weights.append(numpy_helper.from_array(np.full(shape, 1 + number, np.float32), weight))
        feed[x] = np.ones(probe.input_shape, np.float32)
        options: dict[str, Any] = {
            "strides": probe.strides,
            "pads": 2 * probe.padding,
            "group": probe.groups,
        }
        kind = ("ConvTranspose" if probe.is_transposed else "Conv") if probe.sides else "MatMul"
        nodes.append(helper.make_node(kind, [x, weight], [y], y, **options if probe.sides else {}))
    inputs = [
        helper.make_tensor_value_info(x, TensorProto.FLOAT, own.shape) for x, own in feed.items()
    ]
    outputs = [helper.make_tensor_value_info(node.name, TensorProto.FLOAT, None) for node in nodes]
    graph = helper.make_graph(nodes, "probes", inputs, outputs, weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile")
        runtime = session(model.SerializeToString(), device.type, one_size=True, profile=profile)
        for _ in range(1 + REPEATS):
            runtime.run(None, feed)
        events = json.loads(Path(runtime.end_profiling()).read_bytes())
    times: dict[int, list[float]] = defaultdict(list)
    for event in events:
        if event["name"].startswith("probe_") and event["name"].endswith("_kernel_time"):
            times[int(event["name"].split("_")[1])].append(max(event["dur"], 1) / 1e6)
    return [min(times[number]) for number in range(len(probes))]
