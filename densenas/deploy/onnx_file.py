"""A network as one ONNX file."""

import copy
import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from densenas.deploy.folding import fold_scales
from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.graph.running import placed_like


def require_onnx() -> None:
    if not all(map(find_spec, ["onnx", "onnxscript", "onnxruntime"])):
        raise DenseNASError("This needs the onnx extra: pip install onnx onnxscript onnxruntime")


def export(
    model: nn.Module,
    example_input: Tensor | tuple[Any, ...] | dict[str, Any],
    out: str | PathLike[str],
    *,
    half: bool = False,
    free_batch: bool = False,
) -> None:
    """Writes `model`, in eval mode, as ONNX. Height and width are free wherever it allows.

    Args:
        half: weights, inputs and outputs in float16.
        free_batch: take any batch size, not only the example's.

    >>> import os, tempfile, torch, densenas
    >>> out = os.path.join(tempfile.mkdtemp(), "model.onnx")
    >>> densenas.export(torch.nn.Conv2d(3, 3, 3), torch.rand(1, 3, 16, 16), out)
    >>> os.path.getsize(out) > 0
    True
    """
    require_onnx()
    model = fold_scales(copy.deepcopy(model).cpu().eval())
    model = model.half() if half else model.float()
    if isinstance(example_input, dict):
        bound = inspect.signature(model.forward).bind(**example_input)
        bound.apply_defaults()
        example_input = bound.args
    inputs = example_input if isinstance(example_input, tuple) else (example_input,)
    inputs = placed_like(model, inputs)
    if free_batch:  # the exporter takes a size of 1 for a constant
        inputs = tree_map_only(Tensor, lambda x: torch.cat([x, x]) if x.ndim else x, inputs)

    def free_axes(x: Any) -> dict[int, Any] | None:
        if not isinstance(x, Tensor):
            return None
        return {axis: Dim.AUTO for axis in range(x.ndim) if axis > 1 or (axis == 0 and free_batch)}

    single = len(tree_leaves(inputs)) == 1
    try:
        with _quiet():
            program = torch.onnx.export(
                model,
                inputs,
                dynamo=True,
                dynamic_shapes=tree_map(free_axes, inputs),
                input_names=["input"] if single else None,
                output_names=["output"],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise DenseNASError(f"PyTorch cannot export this model: {cause}") from error
    assert program is not None
    # The exporter notes each node's source file, which would ship the user's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    with atomic(Path(out)) as partial:
        program.save(partial, external_data=False)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on optional packages and on its own internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
