"""OpenVINO on the CPU, which runs the same ONNX file."""

import re
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from densenas.deploy.flat_model import Feed
from densenas.deploy.runtimes.base import REPEATS, Probe, Target
from densenas.deploy.runtimes.onnx import OnnxRuntime, probe_graph
from densenas.errors import DenseNASError


class OpenVino(OnnxRuntime):
    name, title = "openvino", "OpenVINO"
    rounds_outputs = False

    def version(self) -> str:
        _core()
        return version("openvino")

    def loaded(self, graph: bytes) -> Callable[[Feed], list[np.ndarray]]:
        request = _request(graph, torch.get_num_threads())
        return lambda feed: list(request.infer(_ordered_inputs(request, feed)).values())

    def compiled(self, graph: bytes, feed: Feed, target: Target) -> Callable[[], object]:
        request = _request(graph, target.threads, feed)
        return partial(request.infer, _ordered_inputs(request, feed), share_outputs=True)

    def profile(self, probes: list[Probe], target: Target) -> list[float]:
        graph, feed = probe_graph(probes, target)
        request = _request(self.prepared(graph, feed), target.threads, feed, PERF_COUNT=True)
        fused = {
            node.get_friendly_name(): node.get_rt_info()["originalLayersNames"].astype(str)
            for node in request.get_compiled_model().get_runtime_model().get_ordered_ops()
        }
        for _ in range(1 + REPEATS):
            request.infer(feed)
        seconds = [1e-6] * len(probes)
        for node in request.profiling_info:  # Each is the mean of the runs.
            is_layer = re.search("Conv(?!ert)|Deconv|FullyConnected|MatMul", node.node_type)
            if is_layer and (name := re.search(r"probe_(\d+)_", fused[node.node_name])):
                seconds[int(name[1])] += node.real_time.total_seconds()
        return seconds


@cache
def _core() -> Any:
    if "openvino" not in sys.modules:
        if find_spec("openvino") is None:
            raise DenseNASError("This needs the openvino extra: pip install openvino")
        # Importing its converter reports the import to Intel. OpenVINO goes on without it.
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        try:
            import_module("openvino")
        finally:
            del sys.modules["openvino.tools.ovc"]
    return import_module("openvino").Core()


def _request(graph: bytes, threads: int, sized_like: Feed | None = None, **options: Any) -> Any:
    """It is far quicker with the sizes fixed, as one who ships with it would have them."""
    model = _core().read_model(graph)
    if sized_like is not None:
        model.reshape({x.any_name: list(sized_like[x.any_name].shape) for x in model.inputs})
    options |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    return _core().compile_model(model, "CPU", options).create_infer_request()


def _ordered_inputs(request: Any, feed: Feed) -> list[Any]:
    return [feed[min(x.names & feed.keys())] for x in request.model_inputs]
