import math

import onnx
import pytest

from densenas.accelerating import mixed_precision
from densenas.accelerating.bench import Bench
from densenas.deploy.runtimes.base import Target


def weight_bytes(graph):
    return sum(len(x.raw_data) for x in onnx.load_from_string(graph).graph.initializer)


@pytest.fixture
def fewer_bytes_are_faster(monkeypatch):
    """In place of the stopwatch, so that no test depends on a clock."""

    def speed_up(bench, graph, over=None):
        return weight_bytes(over or bench.graph) / weight_bytes(graph)

    def layer_seconds(target, probes):
        return {probe: float(math.prod(probe.weight_shape)) for probe in probes}

    monkeypatch.setattr(Bench, "speed_up", speed_up)
    monkeypatch.setattr(Target, "layer_seconds", layer_seconds)
    monkeypatch.setattr(mixed_precision, "SENSITIVITY_SECONDS", 1000)
