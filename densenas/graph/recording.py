"""The torch calls of one run, to be made again without the model's Python.

Any number of replays can be under way at once, since none of them touches an attribute, a global
or a `with` block of the model. A replay takes the path that the run took, and routes as it did:
indices, and masks that select, are those of the run.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from densenas.graph.nested import tensors, tree_leaves, tree_map_only
from densenas.graph.tape import Place, version_of

_SELECTING = {"getitem", "setitem", "index_put", "masked_select", "masked_scatter"}


@dataclass(frozen=True, slots=True)
class _Slot:
    number: int


class _Step(NamedTuple):
    place: Place
    func: Callable[..., Any]
    arguments: Any
    reads: list[int]
    writes: range
    autocast: torch.dtype | None


class Recording:
    def __init__(self, inputs: Any, device: torch.device) -> None:
        self._slots, self._count, self._device = WeakIdKeyDictionary(), 0, device.type
        self._steps: list[_Step] = []
        self._outside: dict[int, tuple[Tensor, int]] = {}
        """What no call made, such as weights, each with its version when it was first read."""
        self._fixed: dict[int, Tensor] = {}
        self._inputs = self._new(list(tensors(inputs).values()))
        self.nbytes = 0
        """Of the tensors that it keeps, but for the model's."""

    def note(self, place: Place, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Call it after each call of the run."""
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if not made and place.function not in ("setitem", "set"):
            return
        reads, types = list[int](), set[torch.dtype]()

        def slot(x: Tensor) -> _Slot | Tensor:
            types.add(x.dtype)
            if place.function in _SELECTING and x.dtype == torch.bool and x is not args[0]:
                return self._kept(x)
            if x not in self._slots:
                self._outside[self._new([x])[0]] = x.detach() if x.grad_fn else x, version_of(x)
                self.nbytes += x.nbytes * (not isinstance(x, nn.Parameter))
            reads.append(self._slots[x])
            return _Slot(self._slots[x])

        arguments, writes = tree_map_only(Tensor, slot, (args, kwargs)), self._new(made)
        if not all(map(_is_index, types)):
            for number, x in zip(writes, made, strict=True):
                if _is_index(x.dtype) or place.function.startswith("unique"):
                    self._fixed[number] = self._kept(x)
        is_cast = torch.is_autocast_enabled(self._device)
        autocast = torch.get_autocast_dtype(self._device) if is_cast else None
        self._steps.append(_Step(place, func, arguments, reads, writes, autocast))

    def replay(
        self, inputs: Any, make_call: Callable[..., Any]
    ) -> Iterator[tuple[Place, Any, Any]]:
        """Pauses before each call of a weight, with its place and arguments.

        `make_call` takes a place, a function, and its positional and keyword arguments.
        """
        values = dict(zip(self._inputs, tensors(inputs).values(), strict=True))
        del inputs
        for number, (x, version) in self._outside.items():
            is_scratch = version_of(x) != version and not isinstance(x, nn.Parameter)
            values[number] = x.clone() if is_scratch else x

        def value(slot: _Slot) -> Tensor:
            return values[slot.number]

        last = {n: at for at, step in enumerate(self._steps) for n in (*step.reads, *step.writes)}
        for at, (place, func, arguments, reads, writes, dtype) in enumerate(self._steps):
            args, kwargs = tree_map_only(_Slot, value, arguments)
            if place.ordinal == 0:
                yield place, args, kwargs
            with torch.autocast(self._device, dtype) if dtype else nullcontext():
                result = tree_leaves(make_call(place, func, args, kwargs))
            values |= zip(writes, (x for x in result if isinstance(x, Tensor)), strict=True)
            values |= {n: self._fixed[n].clone() for n in writes if n in self._fixed}
            del result
            for number in {n for n in (*reads, *writes) if last[n] == at}:
                del values[number]

    def _new(self, made: list[Tensor]) -> range:
        numbers, self._count = range(self._count, self._count + len(made)), self._count + len(made)
        for x, number in zip(made, numbers, strict=True):
            self._slots[x] = number
        return numbers

    def _kept(self, x: Tensor) -> Tensor:
        self.nbytes += x.nbytes
        return x.detach().clone()


def _is_index(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
