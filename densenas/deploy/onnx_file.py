"""A network as one ONNX file."""

from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from densenas.deploy.int8 import Calibration, Quantised, compare, quantise
from densenas.deploy.onnx_graph import flattened, onnx_graph
from densenas.deploy.serialised import write_graph
from densenas.errors import DenseNASError


def export(
    model: nn.Module,
    example_input: Any,
    out: str | PathLike[str],
    *,
    half: bool = False,
    free_batch: bool = False,
    int8: Calibration | None = None,
) -> Quantised | None:
    """Writes `model`, in eval mode, as ONNX. Height, width and length are free where it allows.

    A single input is called `input`, and a single output `output`. Several are named after the
    parameters of `forward`, and after the keys or fields of what it returns.

    Args:
        example_input: a tensor, a tuple of arguments, or a dict of keyword arguments.
        half: inputs and outputs in float16, and all weights and layers that fit its range.
        free_batch: take any batch size, not only the example's.
        int8: a task, on whose training batches to calibrate 8-bit weights and activations.
            The batch size is then free.

    Returns:
        With `int8`, its measured speed and metrics beside those of the float model.

    >>> import os, tempfile, torch, densenas
    >>> out = os.path.join(tempfile.mkdtemp(), "model.onnx")
    >>> densenas.export(torch.nn.Conv2d(3, 3, 3), torch.rand(1, 3, 16, 16), out)
    >>> os.path.getsize(out) > 0
    True
    """
    if int8 is not None and not isinstance(int8, Calibration):
        raise DenseNASError(
            "int8 needs data to calibrate on. Give int8=task, or for unlabelled batches"
            " int8=densenas.Distillation(model, batches, batches)."
        )
    if int8 is not None and half:
        raise DenseNASError("A file is either half or int8. Choose one.")
    flat = flattened(model, example_input)
    graph, measured = onnx_graph(flat, free_batch or int8 is not None), None
    if int8 is not None:
        float_graph, graph = graph, quantise(graph, flat, int8)
        measured = compare(graph, float_graph, flat, int8)
    if half:
        from densenas.deploy.half_precision import in_half_precision  # It imports the onnx extra.

        graph = in_half_precision(graph, flat)
    write_graph(graph, Path(out))
    return measured
