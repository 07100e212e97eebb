"""Finding by trial which sizes of its inputs a model leaves free."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from densenas.graph.running import quiet_trial, resized

Axis = tuple[int, int]
"""The number of an input, and one of its axes."""


def at_other_sizes(model: nn.Module, inputs: Sequence[Tensor], batch: bool) -> list[Tensor]:
    """`inputs`, with another size on each axis where `model` takes one. `batch` tries that too."""
    by_place: dict[tuple[int, int], list[Axis]] = defaultdict(list)
    by_size: dict[int, list[Axis]] = defaultdict(list)
    for number, x in enumerate(inputs):
        for axis, size in enumerate(x.shape):
            if _may_vary(x, axis, batch):
                by_place[axis, size].append((number, axis))
                by_size[size].append((number, axis))
    # A mask changes with its tokens, and a square one on both sides. The largest go first, since
    # they shrink, which makes the other trials quick.
    groups = [(size, group) for (_, size), group in by_place.items()]
    groups = sorted(groups, reverse=True) + [item for item in by_size.items() if len(item[1]) > 1]
    varied = list(inputs)
    for count, (size, group) in enumerate(groups):
        if all(varied[number].shape[axis] != size for number, axis in group):
            continue
        # An odd size shows the most, but some models take only multiples.
        others = [37 + 2 * count, 64, 2 * size] if size > 64 else [size + 3 + 2 * count, 2 * size]
        for other in others:
            if _takes(model, trial := with_size(varied, group, other)):
                varied = trial
                break
    return varied


def _may_vary(x: Tensor, axis: int, batch: bool) -> bool:
    is_picture = x.ndim > 3
    if axis == 0:  # A sequence may come before its batch.
        return batch or (len(x) > 1 and not is_picture)
    return x.shape[axis] > 1 or (axis > 1 if is_picture else x.shape[axis] == axis == 1)


def with_size(inputs: Sequence[Tensor], axes: list[Axis], size: int) -> list[Tensor]:
    return [resized(x, {a: size for n, a in axes if n == at}) for at, x in enumerate(inputs)]


def _takes(model: nn.Module, inputs: Sequence[Tensor]) -> bool:
    try:
        with quiet_trial():
            model(*(x.clone() for x in inputs))
    except Exception:  # A model may refuse a size in any way.
        return False
    return True
