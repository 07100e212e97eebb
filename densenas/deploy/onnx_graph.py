"""Turning a model into an ONNX graph that is right at every size that it takes."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from densenas.deploy.flat_model import FlatModel
from densenas.deploy.free_axes import at_other_sizes, with_size
from densenas.deploy.inference import filled
from densenas.errors import DenseNASError, first_line
from densenas.graph.copying import copied
from densenas.graph.running import placed_like, quiet_trial, seeded

Axes = dict[str, list[int]]
"""The free axes of each input."""


def has_onnx() -> bool:
    return all(map(find_spec, ["onnx", "onnxscript", "onnxruntime"]))


def require_onnx() -> None:
    if not has_onnx():
        raise DenseNASError("This needs the onnx extra: pip install onnx onnxscript onnxruntime")


def flattened(model: nn.Module, example: Any, dtype: torch.dtype = torch.float32) -> FlatModel:
    """A copy on the CPU."""
    require_onnx()
    model = copied(model).to("cpu", dtype)
    return FlatModel(model, placed_like(model, filled(example)))


@torch.no_grad()
def onnx_graph(flat: FlatModel, free_batch: bool) -> bytes:
    """Free sizes are checked, since both of PyTorch's exporters may silently freeze one."""
    example = list(flat.inputs.values())
    with seeded(0):
        varied = at_other_sizes(flat, example, free_batch)
        outputs = flat.output_names(flat.structured(*map(Tensor.clone, varied)))
        free = {
            name: [a for a in range(x.ndim) if x.shape[a] != y.shape[a] or (x.ndim > 3 and a > 1)]
            for (name, x), y in zip(flat.inputs.items(), varied, strict=True)
        }
        # Only the exporter that traces keeps the length of a recurrent layer's input free.
        for exporter in (_exported, traced_graph):
            with suppress(Exception):  # Whatever its cause, the last attempt reports it.
                graph = exporter(flat, example, free, outputs)
                if agrees(graph, flat, dict(zip(free, varied, strict=True))):
                    return _without_notes(graph)
    batch = {name: [0] if free_batch and 0 in axes else [] for name, axes in free.items()}
    try:
        graph = _exported(flat, example, batch, outputs)
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise DenseNASError(f"PyTorch cannot export this model: {cause}") from error
    if free != batch:
        shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in flat.inputs.items())
        warnings.warn(
            f"PyTorch cannot export this model for free sizes. The file takes only {shapes}.",
            stacklevel=4,
        )
    return _without_notes(graph)


def traced_graph(
    model: nn.Module, inputs: Sequence[Tensor], free: Axes, outputs: list[str]
) -> bytes:
    """By the exporter that traces, in a tenth of the time. It raises if a branch was frozen."""
    file: Any = io.BytesIO()
    with quiet():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        torch.jit.TracerWarning.ignore_lib_warnings()
        torch.onnx.export(
            model,
            tuple(map(Tensor.clone, inputs)),
            file,
            dynamo=False,
            input_names=list(free),
            output_names=outputs,
            dynamic_axes={name: {a: f"{name}_{a}" for a in axes} for name, axes in free.items()},
        )
    return file.getvalue()


def session(
    graph: bytes, device: str = "cpu", *, one_size: bool = False, profile: Path | None = None
) -> Any:
    """An `onnxruntime.InferenceSession` with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Errors are raised as well.
    # An idle session that spins would take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = one_size  # A plan for each size of input would pile up.
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    provider = "CUDAExecutionProvider" if device == "cuda" else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise DenseNASError(
            "This ONNX Runtime has no CUDA. Install onnxruntime-gpu, or use the CPU."
        )
    return onnxruntime.InferenceSession(graph, options, [provider])


def run(runtime: Any, inputs: dict[str, Tensor]) -> list[Tensor]:
    """Runs a session on those of `inputs` that its graph reads."""
    feed = {given.name: inputs[given.name].numpy(force=True) for given in runtime.get_inputs()}
    return [torch.from_numpy(output) for output in runtime.run(None, feed)]


def agrees(graph: bytes, model: FlatModel, inputs: dict[str, Tensor]) -> bool:
    """Whether `graph` declares the shapes that `model` gives for `inputs`, and gives its values."""
    runtime = session(graph)
    expected, again = (model(*map(Tensor.clone, inputs.values())) for _ in range(2))
    found = zip(runtime.get_outputs(), run(runtime, inputs), expected, again, strict=True)
    for declared, ours, theirs, repeated in found:
        sizes = zip(declared.shape, theirs.shape, strict=False)
        if ours.shape != theirs.shape or any(isinstance(a, int) and a != b for a, b in sizes):
            return False
        # Indices may differ by a tie, and a model that samples differs from itself.
        if theirs.is_floating_point() and theirs.numel() and theirs.equal(repeated):
            share = 0.05 if theirs.dtype == torch.float16 else 1e-3
            tolerance = share * float(theirs.nan_to_num(0, 0, 0).abs().max()) + 1e-5
            if not ours.allclose(theirs, 0, tolerance):
                return False
    return True


def _exported(model: nn.Module, inputs: Sequence[Tensor], free: Axes, outputs: list[str]) -> bytes:
    axes = [(n, a) for n, numbers in enumerate(free.values()) for a in numbers]
    # This exporter takes a size of 1 for a constant.
    inputs = with_size(inputs, [(n, a) for n, a in axes if inputs[n].shape[a] == 1], 2)
    with quiet():
        program = torch.onnx.export(
            model,
            tuple(map(Tensor.clone, inputs)),
            dynamo=True,
            dynamic_shapes=(tuple(dict.fromkeys(numbers, Dim.AUTO) for numbers in free.values()),),
            input_names=list(free),
            output_names=outputs,
            verbose=False,
        )
    assert program is not None
    return program.model_proto.SerializeToString()


def _without_notes(graph: bytes) -> bytes:
    """The exporter notes source files and arguments, which would ship the user's paths."""
    import onnx

    def clear(part: Any) -> None:
        for field, value in part.ListFields():
            if field.name in ("doc_string", "metadata_props"):
                part.ClearField(field.name)
            elif field.message_type:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    clear(inner)

    clear(proto := onnx.load_from_string(graph))
    return proto.SerializeToString()


@contextmanager
def quiet() -> Iterator[None]:
    """The exporters remark on optional packages and on their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), quiet_trial():
            yield
    finally:
        logging.disable(before)
