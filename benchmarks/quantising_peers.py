"""ONNX Runtime's quantiser and NNCF, each in the variants that its manual offers."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantType

SAMPLES = 128


def onnx_runtime_variants(
    graph: bytes, feeds: list[dict], attends: bool
) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """All with a scale for each output channel, and all 8 bits of the weights."""

    def quantised(quantise: Callable[..., None]) -> bytes:
        logging.disable(logging.WARNING)
        with tempfile.TemporaryDirectory() as folder:
            plain, folded, out = (Path(folder, f"{name}.onnx") for name in "abc")
            plain.write_bytes(graph)
            quantization.quant_pre_process(plain, folded, skip_symbolic_shape=True)
            quantise(folded, out, per_channel=True)
            return out.read_bytes()

    def static(method: CalibrationMethod, count: int, *paths: Path, **options: Any) -> None:
        reader = SimpleNamespace(get_next=partial(next, iter(feeds[:count]), None))
        options |= {"activation_type": QuantType.QUInt8, "calibrate_method": method}
        quantization.quantize_static(*paths, reader, **options)

    if attends:
        dynamic = partial(quantization.quantize_dynamic, op_types_to_quantize=["MatMul", "Gather"])
        yield "dynamic", partial(quantised, dynamic)
        return
    minmax = partial(static, CalibrationMethod.MinMax, SAMPLES)
    yield "static", partial(quantised, minmax)
    # It holds every activation of every sample at once.
    yield "percentile", partial(quantised, partial(static, CalibrationMethod.Percentile, 16))
    layers = ["Conv", "Gemm", "MatMul"]
    yield "layers only", partial(quantised, partial(minmax, op_types_to_quantize=layers))


def openvino() -> Any:
    os.environ["NNCF_CI"] = "1"  # Neither library then sends telemetry.
    sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino


def nncf_default(model: Any, feeds: list[dict], attends: bool) -> Any:
    nncf, options = _nncf(attends)
    return nncf.quantize(model, nncf.Dataset(feeds[:SAMPLES]), **options)


def nncf_accuracy_aware(
    model: Any,
    feeds: list[dict],
    attends: bool,
    labelled: list[tuple[dict, Any]],
    metric: Callable[[list[torch.Tensor], list[Any]], float],
    max_drop: float,
) -> Any:
    nncf, options = _nncf(attends)

    def validate(compiled: Any, items: Iterable[tuple[dict, Any]]) -> tuple[float, list]:
        outputs, labels = zip(*((compiled(feed)[0], label) for feed, label in items), strict=True)
        score = metric(list(map(torch.from_numpy, outputs)), list(labels))
        return score, [[output] for output in outputs]

    data = nncf.Dataset(feeds[:SAMPLES]), nncf.Dataset(labelled, lambda item: item[0])
    return nncf.quantize_with_accuracy_control(model, *data, validate, max_drop=max_drop, **options)


def _nncf(attends: bool) -> tuple[Any, dict[str, Any]]:
    openvino()
    import nncf

    nncf.disable_logging()
    kind = nncf.ModelType.TRANSFORMER if attends else None
    return nncf, {"subset_size": SAMPLES, "model_type": kind}
