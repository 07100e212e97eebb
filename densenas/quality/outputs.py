"""A model's outputs by path: pairing two models' tensors, and telling tokens from padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from densenas.errors import DenseNASError
from densenas.graph.nested import TreePath, tensors
from densenas.graph.running import NamedInputs
from densenas.graph.tape import results_of

Outputs = dict[TreePath, Tensor]


def outputs_of(output: Any) -> Outputs:
    return floating(results_of(output))


def floating(results: Outputs) -> Outputs:
    """A single number beside other tensors is a loss, and is left out."""
    found = {path: x for path, x in results.items() if x.is_floating_point()}
    return {path: x for path, x in found.items() if x.ndim} or found


def channel_axis(x: Tensor) -> int:
    return 1 if x.ndim > 3 else -1


def name_of(path: TreePath) -> str:
    return ".".join(map(str, path)) or "output"


def paired(ours: Outputs, shapes: Mapping[TreePath, torch.Size]) -> Outputs:
    """`ours` under another model's paths: by name, or in order where one side has no names.

    >>> paired({(0,): torch.ones(1), (1,): torch.ones(2)}, {("logits",): torch.Size([1, 1])})
    {('logits',): tensor([[1.]])}
    """
    found = {path: x for path, x in ours.items() if path in shapes}
    named = [any(isinstance(key, str) for path in side for key in path) for side in (ours, shapes)]
    if not found and not all(named):
        found = dict(zip(shapes, ours.values(), strict=False))
    for path, x in found.items():
        if x.squeeze().shape == tuple(size for size in shapes[path] if size != 1):
            found[path] = x.reshape(shapes[path])
    return found


def shapes_in(outputs: Outputs) -> dict[str, tuple[int, ...]]:
    return {name_of(path): tuple(x.shape) for path, x in outputs.items()}


def mismatch(ours: Outputs, theirs: Outputs) -> DenseNASError:
    return DenseNASError(f"The model gives {shapes_in(ours)}, but its teacher {shapes_in(theirs)}.")


def named_inputs(inputs: Any, parameters: Sequence[str]) -> dict[str, Tensor]:
    """The tensors of a batch by their own names, or else by `forward`'s `parameters`."""
    if isinstance(inputs, tuple) and not hasattr(inputs, "_fields"):
        names = [*parameters, *map(str, range(len(inputs)))][: len(inputs)]
        if isinstance(inputs, NamedInputs):
            pairs = zip(inputs.names, names, strict=True)
            names = [own if isinstance(own, str) else name for own, name in pairs]
        inputs = dict(zip(names, inputs, strict=True))
    return {
        next((key for key in reversed(path) if isinstance(key, str)), name_of(path)): x
        for path, x in tensors(inputs).items()
    }


def real_tokens(inputs: Mapping[str, Tensor], x: Tensor) -> Tensor | None:
    """Which of `x`'s (samples, tokens) are not padding, if a mask among the inputs says."""
    is_decoded = "decoder_input_ids" in inputs
    for name, mask in inputs.items():
        if x.ndim < 2 or mask.shape != x.shape[:2] or is_decoded != name.startswith("decoder"):
            continue
        marked = (mask != 0).to(x.device)
        if name.endswith("padding_mask"):  # PyTorch's convention
            return ~marked
        if name.endswith("attention_mask") or (name == "mask" and bool(marked[:, 0].all())):
            return marked
    return None
