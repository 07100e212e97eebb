"""The example input: its place in the model's signature, and variations on it."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.nested import map_tensors, tensors


@dataclass
class Example:
    args: tuple
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example_input: Any) -> Self:
        if isinstance(example_input, dict):
            example = cls((), example_input)
        else:
            example = cls(example_input if type(example_input) is tuple else (example_input,), {})
        if not example.tensors:
            raise DenseNASError(
                "The example input holds no tensor. "
                "Give a tensor, a tuple of arguments or a dict of keyword arguments."
            )
        return example

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors((self.args, self.kwargs)).values())

    def map(self, function: Any) -> "Example":
        return Example(*map_tensors(function, (self.args, self.kwargs)))

    def bind(self, model: nn.Module) -> inspect.BoundArguments:
        signature = inspect.signature(model.forward)
        try:
            bound = signature.bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise DenseNASError(
                f"The example input does not fit forward{signature}: {error}. A tuple is taken "
                "as positional arguments and a dict as keywords: put one in a tuple to pass it."
            ) from None
        bound.apply_defaults()
        return bound

    def by_name(self, model: nn.Module) -> dict[str, tuple[Any, tuple]]:
        """The value of each of the model's parameters, and its default if it has one."""
        bound = self.bind(model)
        named: dict[str, tuple[Any, tuple]] = {}
        for name, parameter in bound.signature.parameters.items():
            value, default = bound.arguments[name], parameter.default
            if parameter.kind is parameter.VAR_POSITIONAL:
                named |= {f"{name}{index}": (item, ()) for index, item in enumerate(value)}
            elif parameter.kind is parameter.VAR_KEYWORD:
                named |= {key: (item, ()) for key, item in value.items()}
            else:
                named[name] = (value, () if default is parameter.empty else (default,))
        return named

    def resized(self, sizes: list[int] | None = None, *, batch: int | None = None) -> "Example":
        """Other values, with the largest tensor at these spatial sizes and the rest in step."""
        old = self.sizes
        old_batch = max(self.tensors, key=Tensor.numel).shape[:1]

        def resize(tensor: Tensor) -> Tensor:
            shape = list(tensor.shape)
            if batch and shape and tensor.shape[:1] == old_batch:
                shape[0] = batch
            if sizes and len(shape) == len(old) + 2:
                pairs = zip(shape[2:], sizes, old, strict=True)
                shape[2:] = [max(1, size * new // before) for size, new, before in pairs]
            if not tensor.numel():
                return tensor
            # Drawn from the example's own, so that indices and masks stay valid.
            drawn = tensor.flatten()[torch.randint(tensor.numel(), shape)]
            constant = tensor.is_floating_point() and tensor.min() == tensor.max()
            return drawn + torch.rand_like(drawn) if constant else drawn

        return self.map(resize)

    @property
    def sizes(self) -> list[int]:
        return list(max(self.tensors, key=Tensor.numel).shape[2:])

    def probes(self) -> Iterator["Example"]:
        """Inputs likely to take the other side of a branch on size."""
        even = [-(-size // 32) * 32 for size in self.sizes]
        if even != self.sizes:
            yield self.resized(even, batch=2)
        # These stay odd however often they are halved: the first rounding down, the second up.
        for odd in ([size + (31 if size < 64 else -1) for size in even], [s + 1 for s in even]):
            for axis in range(len(even) if len(even) > 1 else 0):
                yield self.resized([*even[:axis], odd[axis], *even[axis + 1 :]], batch=2)
            yield self.resized(odd, batch=3)
        yield self.resized(batch=1)

    def others(self) -> Iterator["Example"]:
        """Inputs to check a result on, the most telling first."""
        axes = list(enumerate(self.sizes))
        yield self.resized([size // 4 * 2 + 3 + 2 * axis for axis, size in axes], batch=2)
        yield self.resized([size // 2 * 2 + 3 + 2 * axis for axis, size in axes], batch=2)
        yield self.resized([size + 32 * (axis == 0) for axis, size in axes], batch=2)
        yield self.resized(batch=3)
        yield self.resized()
