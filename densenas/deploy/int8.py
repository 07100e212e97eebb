"""Quantising a graph to 8 bits with ONNX Runtime, and measuring what that gains and costs."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from densenas.deploy.flat_model import FlatModel
from densenas.deploy.latency import side_by_side
from densenas.deploy.onnx_graph import quiet, run, session
from densenas.errors import DenseNASError
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import arguments, placed_like

CALIBRATION_BATCHES = 32

_PRODUCTS = ["Conv", "Gemm", "MatMul"]


@runtime_checkable
class Calibration(Protocol):
    """What quantising needs of a task."""

    def one_pass(self, seed: int) -> Iterator[Any]: ...

    def inputs(self, batch: Any) -> Any: ...

    def evaluate(self, model: nn.Module) -> dict[str, float]: ...


@dataclass(frozen=True)
class Quantised:
    """An 8-bit file beside the float one, both in ONNX Runtime on this CPU."""

    metrics: dict[str, float]
    """The task's, on its validation samples."""
    float_metrics: dict[str, float]
    seconds: float
    """For the example input."""
    float_seconds: float
    bytes: int
    float_bytes: int

    @property
    def speed_up(self) -> float:
        return self.float_seconds / self.seconds


def quantise(graph: bytes, flat: FlatModel, task: Calibration) -> bytes:
    """Weights by channel, and activations by their ranges on training batches."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load_from_string(graph)
    names = [given.name for given in model.graph.input]

    def feed(batch: Any) -> dict[str, Any]:
        inputs = placed_like(flat, task.inputs(batch))
        named = flat.named_inputs(*arguments(flat.model, inputs))
        if missing := [name for name in names if name not in named]:
            raise DenseNASError(f"The task gives the model no {missing[0]}, as the example does.")
        return {name: named[name].numpy(force=True) for name in names}

    feeds = map(feed, islice(task.one_pass(seed=0), CALIBRATION_BATCHES))
    reader = SimpleNamespace(get_next=partial(next, feeds, None))
    # Attention's masks and a LayerNorm's stream have outliers that would leave few levels.
    attends = any(node.op_type in ("LayerNormalization", "Softmax") for node in model.graph.node)
    with tempfile.TemporaryDirectory() as folder, quiet():
        quantization.quantize_static(
            model,
            path := Path(folder, "int8.onnx"),
            reader,
            op_types_to_quantize=_PRODUCTS if attends else None,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={
                "MatMulConstBOnly": True,
                "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"] if attends else [],
            },
        )
        return path.read_bytes()


@torch.no_grad()
def compare(graph: bytes, float_graph: bytes, flat: FlatModel, task: Calibration) -> Quantised:
    runtimes = session(graph), session(float_graph)
    metrics, float_metrics = (task.evaluate(_stand_in(runtime, flat)) for runtime in runtimes)
    ours, theirs = (partial(run, runtime, flat.inputs) for runtime in runtimes)
    timing = side_by_side(ours, theirs, rounds=3)
    return Quantised(
        metrics, float_metrics, timing.seconds, timing.dense_seconds, len(graph), len(float_graph)
    )


def _stand_in(runtime: Any, flat: FlatModel) -> nn.Module:
    """Takes the model's arguments and gives outputs of its types, but runs `runtime`."""
    like = map_tensors(Tensor.clone, flat.structured(*map(Tensor.clone, flat.inputs.values())))

    @wraps(flat.model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        outputs = run(runtime, flat.named_inputs(args, kwargs))
        made = dict(zip(map(id, tensors(like).values()), outputs, strict=True))
        return map_tensors(lambda old: made[id(old)], like)

    module = nn.Module()
    module.register_buffer("place", torch.zeros(()))  # Tasks lay inputs out like its tensors.
    module.forward = forward
    return module.eval()
