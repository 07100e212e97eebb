"""Turning a model into an ONNX graph that is right at every size that it takes."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from densenas.deploy.flat_model import FlatModel
from densenas.deploy.free_axes import Sizes, other_sizes, with_sizes
from densenas.deploy.inference import filled
from densenas.deploy.serialised import SerialisedModel, serialised, weights_folder
from densenas.deploy.size_branches import SizeBranches
from densenas.errors import DenseNASError, first_line
from densenas.graph.copying import copied
from densenas.graph.running import placed_like, quiet_trial, seeded

Axes = dict[str, list[int]]
"""The free axes of each input."""

OPSET = 20
"""The latest that the exporter which traces can write, and the other's default."""


class _Recipe(NamedTuple):
    sizes: Sizes
    """For each free axis, another size than the example's that the model takes."""
    traces: bool


class _BranchesOnSize(Exception):
    """No exporter can keep these sizes free."""


def require_onnx() -> None:
    if not all(map(find_spec, ["onnx", "onnxscript", "onnxruntime"])):
        raise DenseNASError("This needs the onnx extra: pip install onnx onnxscript onnxruntime")


def flattened(model: nn.Module, example: Any, dtype: torch.dtype = torch.float32) -> FlatModel:
    """A copy on the CPU."""
    require_onnx()
    model = copied(model).to("cpu", dtype)
    return FlatModel(model, placed_like(model, filled(example)))


@torch.no_grad()
def onnx_graph(flat: FlatModel, free_batch: bool, like: bytes | None = None) -> bytes:
    """With every size free that the model lets vary, or else the batch alone, or else none.

    Both of PyTorch's exporters may silently freeze a size or a branch, so each graph is checked.
    Tracing comes first, as it takes a tenth of the time.

    Args:
        like: what this returned for a model with the same `forward` and example, such as the
            original of a pruned copy. That spares the search for free axes and for branches.
    """
    example = list(flat.inputs.values())
    with seeded(0):
        with suppress(Exception):  # Whatever its cause, the last attempt reports it.
            if (known := getattr(like, "recipe", None)) and (graph := _checked(flat, known, True)):
                return graph
        wanted = other_sizes(flat, example, free_batch)
        batch = {axis: size for axis, size in wanted.items() if free_batch and axis[1] == 0}
        choices = {len(sizes): sizes for sizes in (wanted, batch, {})}.values()
        failure, branching = None, []
        for recipe in (_Recipe(sizes, traces) for sizes in choices for traces in (True, False)):
            try:
                if recipe.sizes not in branching and (graph := _checked(flat, recipe)):
                    break
                failure = None
            except _BranchesOnSize:
                branching.append(recipe.sizes)
            except Exception as error:
                failure = error.__cause__ or error
        else:
            cause = first_line(failure) if failure else "the graph gives other outputs than it does"
            raise DenseNASError(f"PyTorch cannot export this model: {cause}") from failure
    if recipe.sizes != wanted:
        shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in flat.inputs.items())
        warnings.warn(
            f"This model runs other code at other sizes, or PyTorch cannot keep them free. The "
            f"file takes only {shapes}{', but with any batch size' * bool(recipe.sizes)}.",
            stacklevel=4,
        )
    return graph


def _checked(flat: FlatModel, recipe: _Recipe, is_proven: bool = False) -> SerialisedModel | None:
    """None if it is wrong at some size. `is_proven` trusts the recipe but for one run."""
    example = list(flat.inputs.values())
    varied = with_sizes(example, recipe.sizes)
    free = {name: [a for n, a in recipe.sizes if n == at] for at, name in enumerate(flat.inputs)}
    # Running at the other sizes also makes the model drop what it cached for the example's.
    outputs = flat.output_names(varied)
    if recipe.traces:
        graph, may_branch = _traced(flat, example, free, outputs)
        freezes_numbers = True
    else:
        graph, freezes_numbers = _exported(flat, example, free, outputs)
        may_branch = bool(recipe.sizes)
    graph.recipe = recipe
    try:
        runtime = session(graph)
    except Exception:  # Another runtime may have the operation that this one lacks.
        return None if recipe.sizes or recipe.traces else graph

    def agrees_at(inputs: Sequence[Tensor]) -> bool | None:
        return agrees(runtime, flat, dict(zip(free, inputs, strict=True)))

    if agrees_at(varied) is False:
        return None
    if is_proven or not may_branch:
        return graph
    branches = SizeBranches(flat, example, recipe.sizes)
    if recipe.traces and not branches.ignores_values:
        return None
    for sizes, same_operations, is_affordable in branches.departures():
        verdict = agrees_at(with_sizes(example, sizes)) if is_affordable else None
        if not verdict and not same_operations:
            raise _BranchesOnSize
        if verdict is False or (verdict is None and freezes_numbers):
            return None
    return graph


def traced_graph(
    model: nn.Module, inputs: Sequence[Tensor], free: Axes, outputs: list[str]
) -> bytes:
    """Unchecked. With free axes, it raises if a branch or a number may have been frozen."""
    graph, may_branch = _traced(model, inputs, free, outputs)
    if may_branch and any(free.values()):
        raise DenseNASError("This model reads its sizes in Python, which tracing would freeze.")
    return graph


def session(graph: bytes, provider: str = "CPUExecutionProvider", **settings: Any) -> Any:
    """An `onnxruntime.InferenceSession`. `settings` replace those of its `SessionOptions`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Errors are raised as well.
    options.enable_mem_pattern = False  # A plan for each size of input would pile up.
    for name, value in settings.items():
        setattr(options, name, value)
    # An idle session that spins would take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if folder := weights_folder(graph):
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, folder)
    if provider not in onnxruntime.get_available_providers():
        raise DenseNASError(
            "This ONNX Runtime has no CUDA. Install onnxruntime-gpu, or use the CPU."
        )
    return onnxruntime.InferenceSession(graph, options, [provider])


def run(runtime: Any, inputs: dict[str, Tensor]) -> list[Tensor]:
    """Runs a session on those of `inputs` that its graph reads, in the precision that it takes."""
    feed = {}
    for given in runtime.get_inputs():
        x = inputs[given.name]
        feed[given.name] = (x.half() if given.type == "tensor(float16)" else x).numpy(force=True)
    return [torch.from_numpy(output) for output in runtime.run(None, feed)]


@torch.no_grad()
def agrees(runtime: Any, model: FlatModel, inputs: dict[str, Tensor]) -> bool | None:
    """Whether a session declares the shapes that `model` gives for `inputs`, and gives its values.

    None if they differ only where they may: in indices, which a tie decides, or in outputs that
    are random or unstable. It is true for inputs that the model refuses.
    """
    if (expected := model.attempt(inputs.values())) is None:
        return True
    differing = {}
    found = zip(runtime.get_outputs(), run(runtime, inputs), expected, strict=True)
    for number, (declared, ours, theirs) in enumerate(found):
        sizes = zip(declared.shape, theirs.shape, strict=False)
        if ours.shape != theirs.shape or any(isinstance(a, int) and a != b for a, b in sizes):
            return False
        share = 0.05 if ours.dtype == torch.float16 else 1e-3
        if not _is_near(ours, theirs, share):
            differing[number] = share
    if not differing:  # Equal indices prove little: another path may well give the same.
        return any(x.is_floating_point() or x.numel() > 16 for x in expected) or None
    nudged = model(
        *(x * (1 + 1e-6) if x.is_floating_point() else x.clone() for x in inputs.values())
    )
    for n, share in differing.items():
        if expected[n].is_floating_point() and _is_near(nudged[n], expected[n], share / 10):
            return False
    return None


def _is_near(ours: Tensor, theirs: Tensor, share: float) -> bool:
    if ours.shape != theirs.shape or not (theirs.is_floating_point() and theirs.numel()):
        return ours.equal(theirs)
    tolerance = share * float(theirs.nan_to_num(0, 0, 0).abs().max()) + 1e-5
    return ours.to(theirs.dtype).allclose(theirs, 0, tolerance, equal_nan=True)


def _traced(
    model: nn.Module, inputs: Sequence[Tensor], free: Axes, outputs: list[str]
) -> tuple[SerialisedModel, bool]:
    """Also whether the model's Python read a size or a value, of which the graph knows nothing."""
    import onnx_ir as ir
    from onnx_ir.passes import common as passes

    with TemporaryDirectory() as folder, _quiet(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        torch.jit.TracerWarning.ignore_lib_warnings()
        torch.onnx.export(
            model,
            tuple(map(Tensor.clone, inputs)),
            file := f"{folder}/model.onnx",  # Above 2 GB, it puts the weights beside that.
            dynamo=False,
            opset_version=OPSET,
            input_names=list(free),
            output_names=outputs,
            dynamic_axes={name: {a: f"{name}_{a}" for a in axes} for name, axes in free.items()},
        )
        graph = ir.load(file)
        # As the other exporter leaves it: each constant is an initializer, and is read directly.
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(graph)
        passes.IdentityEliminationPass()(graph)
        _restore_weight_tying(graph.graph)
        _name_sizes_apart(graph.graph)
        return serialised(graph), bool(caught)


def _name_sizes_apart(graph: Any) -> None:
    """Tracing can give two outputs' free sizes one name, which declares them equal."""
    import onnx_ir as ir

    given = {str(size) for x in graph.inputs for size in x.shape or ()}
    for output in (y for y in graph.outputs if y.shape is not None):
        output.shape = ir.Shape(
            size if isinstance(size, int) or str(size) in given else f"{output.name}_{axis}"
            for axis, size in enumerate(output.shape)
        )


def _restore_weight_tying(graph: Any) -> None:
    """Tracing stores an embedding a second time, transposed, for the layer that is tied to it."""
    import onnx_ir as ir

    weights = [x for x in graph.initializers.values() if len(x.const_value.shape) == 2]
    tables = [x for x in weights if any(node.op_type == "Gather" for node in x.consumers())]
    for table, other in product(tables, [x for x in weights if x not in tables]):
        if np.array_equal(table.const_value.numpy().T, other.const_value.numpy()) and other.uses():
            transpose = ir.node("Transpose", [table], outputs=[ir.val(other.name)])
            graph.insert_before(graph[0], transpose)
            other.replace_all_uses_with(transpose.outputs[0])
            del graph.initializers[other.name]


def _exported(
    model: nn.Module, inputs: Sequence[Tensor], free: Axes, outputs: list[str]
) -> tuple[SerialisedModel, bool]:
    """It keeps arithmetic on sizes. Also whether it assumed a size to be under some limit."""
    axes = [(n, a) for n, numbers in enumerate(free.values()) for a in numbers]
    # This exporter takes a size of 1 for a constant.
    inputs = with_sizes(inputs, {(n, a): 2 for n, a in axes if inputs[n].shape[a] == 1})
    with _quiet():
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
    assert program.exported_program is not None
    ranges = program.exported_program.range_constraints.values()
    return serialised(program.model), any(bounds.upper < 2**31 for bounds in ranges)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters remark on optional packages and on their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    # Where tracing fails, this prints the whole graph, past Python's streams.
    no_dump = patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True)
    try:
        with warnings.catch_warnings(action="ignore"), quiet_trial(), no_dump:
            yield
    finally:
        logging.disable(before)
