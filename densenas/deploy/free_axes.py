"""Finding by trial which sizes of its inputs a model leaves free."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from densenas.deploy.flat_model import FlatModel
from densenas.graph.running import resized

Axis = tuple[int, int]
"""The number of an input, and one of its axes."""
Sizes = dict[Axis, int]


def other_sizes(model: FlatModel, inputs: Sequence[Tensor], batch: bool) -> Sizes:
    """Another size for each axis of `inputs` where `model` takes one. `batch` tries that too."""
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
    found: Sizes = {}
    for count, (size, group) in enumerate(groups):
        if all(axis in found for axis in group):
            continue
        # An odd size shows the most, but some models take only multiples.
        others = [37 + 2 * count, 64 + 32 * count, 64] if size > 64 else [size + 3 + 2 * count]
        for other in (other for other in (*others, 2 * size) if other != size):
            trial = found | dict.fromkeys(group, other)
            if model.attempt(with_sizes(inputs, trial)) is not None:
                found = trial
                break
    return found


def _may_vary(x: Tensor, axis: int, batch: bool) -> bool:
    is_picture = x.ndim > 3
    if axis == 0:  # A sequence may come before its batch.
        return batch or (len(x) > 1 and not is_picture)
    return x.shape[axis] > 1 or (axis > 1 if is_picture else x.shape[axis] == axis == 1)


def with_sizes(inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
    return [
        resized(x, {a: sizes[n, a] for n, a in sizes if n == at}) for at, x in enumerate(inputs)
    ]
