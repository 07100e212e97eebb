"""Any model as a function of named tensors, which is all that ONNX knows."""

import inspect
import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from densenas.graph.nested import TreePath, map_tensors, members, tensors, with_members
from densenas.graph.running import arguments, quiet_trial

Feed = dict[str, np.ndarray]
"""The inputs of one run, by name."""

_TRANSPOSED = {
    nn.ConvTranspose1d.forward: functional.conv_transpose1d,
    nn.ConvTranspose2d.forward: functional.conv_transpose2d,
    nn.ConvTranspose3d.forward: functional.conv_transpose3d,
}


class FlatModel(nn.Module):
    """Takes over `model`. Whatever in `example` is no tensor stays as it is there."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.model = model
        # Copies, since one tensor may be given for two arguments.
        args, kwargs = self._call = map_tensors(Tensor.clone, arguments(model, example))
        self.inputs = self.named_inputs(args, kwargs)
        signature = inspect.signature(model.forward)
        given = signature.bind_partial(*args).arguments | kwargs
        self._keeps_cache = bool(given.get("use_cache")) or any(map(_is_cache, given.values()))
        if "use_cache" in signature.parameters and not (self._keeps_cache or "use_cache" in given):
            kwargs["use_cache"] = False
        for layer in model.modules():
            if convolve := _TRANSPOSED.get(type(layer).forward):
                layer.forward = partial(_transposed_convolution, layer, convolve)
        self.eval()

    def named_inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """The tensors of a call, named after `forward`'s parameters, or `input` if there is one."""
        positional = inspect.signature(self.model.forward).bind_partial(*args).arguments
        return _named(tensors(positional | kwargs), "input")

    def structured(self, *inputs: Tensor) -> Any:
        """The model's output, with a key-value cache only if the example asks for that."""
        given = {id(old): new for old, new in zip(self.inputs.values(), inputs, strict=True)}
        args, kwargs = map_tensors(lambda old: given[id(old)], self._call)
        output = self.model(*args, **kwargs)
        return output if self._keeps_cache else _without_cache(output)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors(self.structured(*inputs)).values())

    def attempt(self, inputs: Iterable[Tensor]) -> tuple[Tensor, ...] | None:
        """The outputs, or None if the model refuses these sizes, which it may do in any way."""
        with suppress(Exception), quiet_trial():
            return self(*map(Tensor.clone, inputs))
        return None

    def output_names(self, inputs: Iterable[Tensor]) -> list[str]:
        """By running it."""
        names = _named(tensors(self.structured(*map(Tensor.clone, inputs))), "output")
        return [f"output_{name}" if name in self.inputs else name for name in names]


def as_feed(inputs: dict[str, Tensor]) -> Feed:
    return {name: x.contiguous().numpy(force=True) for name, x in inputs.items()}


def _is_cache(value: Any) -> bool:
    return type(value).__name__.endswith("Cache")


def _without_cache(output: Any) -> Any:
    items = members(output) if isinstance(output, Mapping | tuple | list) else {}
    parts = {key: None if _is_cache(item) else _without_cache(item) for key, item in items.items()}
    is_same = all(map(operator.is_, parts.values(), items.values()))
    return output if is_same else with_members(output, parts)


def _named(found: dict[TreePath, Tensor], kind: str) -> dict[str, Tensor]:
    if len(found) == 1:
        return {kind: next(iter(found.values()))}
    names = ("_".join(map(str, path)) for path in found)
    names = ({"0": kind}.get(n, f"{kind}_{n}") if n[:1].isdigit() else n for n in names)
    return dict(zip(names, found.values(), strict=True))


def _transposed_convolution(
    layer: Any, convolve: Any, input: Tensor, output_size: Sequence[int] | None = None
) -> Tensor:
    """ONNX needs a constant output padding, so this takes the most and cuts to `output_size`."""
    if output_size is None:
        return type(layer).forward(layer, input)
    most = [stride - 1 for stride in layer.stride]
    options = layer.stride, layer.padding, most, layer.groups, layer.dilation
    output = convolve(input, layer.weight, layer.bias, *options)
    for axis in range(-len(most), 0):
        output = output.narrow(axis, 0, output_size[axis])
    return output
