import onnx
import pytest

from densenas.accelerating import mixed_precision
from densenas.accelerating.bench import Bench


def weight_bytes(graph):
    return sum(len(x.raw_data) for x in onnx.load_from_string(graph).graph.initializer)


@pytest.fixture
def fewer_bytes_are_faster(monkeypatch):
    """In place of the stopwatch, so that no test depends on a clock."""

    def speed_up(bench, graph, over=None):
        return weight_bytes(over or bench.graph) / weight_bytes(graph)

    monkeypatch.setattr(Bench, "speed_up", speed_up)
    monkeypatch.setattr(mixed_precision, "SENSITIVITY_SECONDS", 1000)
