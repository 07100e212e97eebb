"""Reduced copies of training images, which show their detail at other sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from densenas.digests import text_digest
from densenas.tasks.sr.bicubic import zoomed
from densenas.tasks.sr.data.cache import Cache
from densenas.tasks.sr.data.pairs import Pair, pair_of


@dataclass(frozen=True)
class Zoomed:
    original: Pair
    zoom: float

    def stamp(self) -> str:
        return f"{self.original.digest} at {self.zoom}"

    def read(self, scale: int) -> Pair:
        return pair_of(self.stamp(), zoomed(self.original.large, self.zoom), scale)


def with_zooms(
    pairs: Sequence[Pair], zooms: Sequence[float], scale: int, patch: int, cache: Cache
) -> list[Pair]:
    """`pairs`, and each at each zoom at which it still holds a patch."""
    copies = [Zoomed(pair, zoom) for pair in pairs for zoom in zooms if pair.side * zoom > patch]
    title = f"zooms {text_digest(copy.stamp() for copy in copies)}"
    return [*pairs, *(cache.pairs(title, copies, scale) if copies else [])]
