"""The example input: its place in the model's signature, and variations on it."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import resized


class Example(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors(self).values())

    @property
    def shape(self) -> torch.Size:
        """That of the largest tensor."""
        return max(self.tensors, key=Tensor.numel).shape

    def cloned(self) -> "Example":
        return map_tensors(lambda tensor: tensor.detach().clone(), self)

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
        """Other values, with the largest tensor at these spatial sizes and the rest to scale."""
        old_batch, old = self.shape[:1], self.shape[2:]

        def resize(tensor: Tensor) -> Tensor:
            shape = list(tensor.shape)
            if batch and shape and tensor.shape[:1] == old_batch:
                shape[0] = batch
            if sizes and len(shape) == len(old) + 2:
                pairs = zip(shape[2:], sizes, old, strict=True)
                shape[2:] = [max(1, size * new // before) for size, new, before in pairs]
            return _redrawn(tensor, shape)

        def repeat(value: Any) -> Any:
            is_by_sample = is_texts(value) and (len(value),) == old_batch
            return (value * batch)[:batch] if batch and is_by_sample else value

        new = map_tensors(resize, self)
        return Example(tuple(map(repeat, new.args)), {k: repeat(v) for k, v in new.kwargs.items()})

    def lengths(self) -> Iterator["Example"]:
        """As sequences of other lengths, along axis 1 or 0. Many models take none of them."""
        largest = self.shape

        def stretch(axis: int, old: int, new: int, x: Tensor) -> Tensor:
            # A mask has the length twice, but a width may equal it by chance.
            is_mask = x.shape != largest and x.shape[-2:] == (old, old)
            axes = (axis, x.ndim - 2, x.ndim - 1) if is_mask else (axis,)
            sizes = [new if n == old and a in axes else n for a, n in enumerate(x.shape)]
            return _redrawn(x, sizes)

        for axis in (1, 0) if len(largest) > 1 else ():
            old = largest[axis]
            for new in (2 * old + 1, -(-(old + 1) // 32) * 32, old + 1, max(1, old // 2)):
                yield map_tensors(partial(stretch, axis, old, new), self)
            if len(largest) > 3:  # axis 0 of pictures is the batch
                return

    def probes(self) -> Iterator["Example"]:
        """Inputs likely to take the other side of a branch on size."""
        even = [-(-size // 32) * 32 for size in self.shape[2:]]
        if tuple(even) != self.shape[2:]:
            yield self.resized(even, batch=2)
        # These stay odd however often they are halved: the first rounding down, the second up.
        for odd in ([size + (31 if size < 64 else -1) for size in even], [s + 1 for s in even]):
            for axis in range(len(even) if len(even) > 1 else 0):
                yield self.resized([*even[:axis], odd[axis], *even[axis + 1 :]], batch=2)
            yield self.resized(odd, batch=3)
        yield self.resized(batch=1)
        yield from self.lengths()

    def others(self) -> Iterator["Example"]:
        """Inputs to check a result on, the most telling first."""
        axes = list(enumerate(self.shape[2:]))
        yield self.resized([size // 4 * 2 + 3 + 2 * axis for axis, size in axes], batch=2)
        yield self.resized([size // 2 * 2 + 3 + 2 * axis for axis, size in axes], batch=2)
        yield self.resized([size + 32 * (axis == 0) for axis, size in axes], batch=2)
        yield self.resized(batch=3)
        yield self.resized()


def is_texts(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and all(type(x) is str for x in value)


def _redrawn(tensor: Tensor, shape: list[int]) -> Tensor:
    """Drawn from the tensor's own values, so that indices and masks stay valid."""
    if not tensor.numel():
        return tensor
    drawn = resized(tensor, dict(enumerate(shape))).flatten()
    drawn = drawn[torch.randperm(len(drawn))].view(shape)
    constant = tensor.is_floating_point() and tensor.min() == tensor.max()
    return drawn + torch.rand_like(drawn) if constant else drawn
