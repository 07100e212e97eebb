"""What shrinking does to one module, in terms that need no example input to do it again."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from densenas.graph.sized_calls import Resize
from densenas.settings import Settings

Ranges = Annotated[str, Field(pattern=r"^\d{1,8}(-\d{1,8})?(,\d{1,8}(-\d{1,8})?)*$")]
"""Indices from 0, in order and with both ends included: `0-15,20,32-47`."""


class Skip(Settings):
    """What a block returns in place of running its code."""

    constant: str
    """The path, within the block, of the removed layer whose bias that is."""
    items: Annotated[int, Field(ge=1, le=8)] | None = None
    """The length of the tuple, if it returns one. The other items are None."""


class Change(Settings):
    """The steps are taken in the order of these fields."""

    baked: bool = False
    """Its weights stop being computed on each call, as under weight norm, and become parameters."""
    unpacked: bool = False
    """An `nn.MultiheadAttention` becomes four linear layers."""
    folded: str | None = None
    """The child that takes the module's place, since the rest only computes its weights.
    A junction keeps its concatenation, and has its gates folded into that child."""
    keep: dict[str, list[Ranges | None]] = Field(default={})
    """For each parameter or buffer, the indices kept along each dimension. None keeps all."""
    sizes: dict[str, NonNegativeInt | list[NonNegativeInt]] = Field(default={})
    """New values for the attributes that hold sizes."""
    removed: bool = False
    """A layer leaves only its bias, and a norm leaves nothing."""
    unread: bool = False
    """Nothing reads the removed layer, so its bias goes too."""
    full: Ranges | None = None
    """The channels of its narrowed input that a layer reads through its whole kernel."""
    pointwise: Ranges | None = None
    """Those that it reads through the centre tap. With neither, it reads all in full."""
    rank: PositiveInt | None = None
    """The channels between two low-rank factors: the kernel writes them, and a 1×1 reads them."""
    split: bool = False
    """The last side of the kernel goes to the second factor: a 3×1, and then a 1×3."""
    moves: dict[str, dict[str, Any]] = Field(default={})
    """Those that build their module themselves, by name, each with its settings."""
    calls: list[Resize] = Field(default=[])
    skipped: Skip | None = None
    merged: Annotated[int, Field(ge=1, le=50)] | Literal[100] | None = None
    """The percentage of tokens that go after the sum fed by this output layer of an attention."""
    prefix: NonNegativeInt = 0
    """So many first tokens, such as a class token, are left out of that."""

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


def ranges(mask: np.ndarray) -> str | None:
    """
    >>> ranges(np.array([1, 1, 1, 0, 1], bool))
    '0-2,4'
    """
    edges = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0, append=0)).tolist()
    runs = zip(edges[::2], edges[1::2], strict=True)
    return ",".join(f"{a}-{b - 1}" if b - a > 1 else str(a) for a, b in runs) or None


def spans(text: str | None) -> list[tuple[int, int]]:
    """The start and the end, not included, of each of some `Ranges`."""
    pairs = re.findall(r"(\d+)(?:-(\d+))?", text or "")
    return [(int(first), int(last or first) + 1) for first, last in pairs]


def indices(runs: Iterable[tuple[int, int]]) -> list[int]:
    return [index for start, end in runs for index in range(start, end)]
