"""Running a picture network in ONNX Runtime, which on a CPU is about twice as fast as PyTorch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from densenas.deploy.onnx_graph import has_onnx, run, session, traced_graph


@torch.no_grad()
def in_onnx_runtime(
    model: nn.Module, example: Tensor, check: Tensor
) -> Callable[[np.ndarray], np.ndarray] | None:
    """`model` as a function of a 1×C×H×W array, if it then gives the same for `check`.

    It is traced, since `export` would spend more seconds than a photograph saves.
    """
    if not has_onnx():
        return None
    try:
        # The exporter would take a bare graph module for a script.
        graph = traced_graph(nn.Sequential(model).eval(), [example], {"input": [2, 3]}, ["output"])
        runtime = session(graph)
        (output,) = run(runtime, {"input": check})
        same = output.allclose(model(check.clone()), rtol=0, atol=1e-4)
    except Exception:  # The model is anyone's, and PyTorch still runs it.
        return None
    return (lambda images: runtime.run(None, {"input": images})[0]) if same else None
