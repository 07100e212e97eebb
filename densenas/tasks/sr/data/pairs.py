"""A large image with its small counterpart, and where such pairs come from."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np

from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import crop_to_multiple, reduce
from densenas.tasks.sr.data.thumbnails import related, thumbnail
from densenas.tasks.sr.formats.reading import read_rgb, read_rgb_alike

_COMPARED = 8


@dataclass(frozen=True, eq=False)
class Pair:
    """Two 8-bit H×W×3 images, the large one exactly `scale` times the size of the small one."""

    name: str
    small: np.ndarray
    large: np.ndarray
    thumbnail: np.ndarray
    """By this, copies in another size or encoding are known."""
    digest: str
    """A hash of the decoded original, whatever its name, its format and the scale."""
    small_digest: str = ""
    """A hash of the small image, if it was supplied and not computed."""
    misfit: str = ""
    """The name of a small image that was supplied, but is of the wrong size."""
    stranger: str = ""
    """The name of a small image that was supplied, but shows another picture."""

    @property
    def content(self) -> tuple[str, str, tuple[int, ...]]:
        """Sorts pairs in an order that owes nothing to names."""
        return self.digest, self.small_digest, self.large.shape

    @property
    def side(self) -> int:
        """The shorter side of the small image."""
        return min(self.small.shape[:2])


class PairSource(Protocol):
    def stamp(self) -> str:
        """Changes whenever the pair would, and is quick to get."""

    def read(self, scale: int) -> Pair: ...


@dataclass(frozen=True)
class SourceImage:
    """An original on disk, with the small image that came with it or else a bicubic one."""

    name: str
    path: Path
    small: Path | None
    small_is_beside: bool
    """If so, the small image is also listed as an original, in case it is one."""
    named_after: tuple[str, ...]
    """The originals beside it of which, by its name, it may be a reduction."""

    def stamp(self) -> str:
        return f"{self.name} {[file_stamp(path) for path in (self.path, self.small) if path]}"

    def read(self, scale: int) -> Pair:
        if self.small is None:
            return pair_of(self.name, read_rgb(self.path), scale)
        large, small = read_rgb_alike([self.path, self.small])
        cropped = crop_to_multiple(large, scale)
        fits = small.shape[:2] == (large.shape[0] // scale, large.shape[1] // scale)
        if fits and related(thumbnail(small), thumbnail(cropped)):
            return Pair(self.name, small, cropped, thumbnail(large), digest(large), digest(small))
        pair = pair_of(self.name, large, scale)
        if self.small_is_beside:  # Only a name tied it to this original.
            return pair
        unused = self.small.name
        return replace(pair, stranger=unused) if fits else replace(pair, misfit=unused)


def pair_of(name: str, large: np.ndarray, scale: int) -> Pair:
    cropped = crop_to_multiple(large, scale)
    small = reduce(large, scale) if scale > 1 and cropped.size else cropped[::scale, ::scale]
    return Pair(name, small, cropped, thumbnail(large), digest(large))


def refuse_own_reductions(pairs: Iterable[Pair], setting: str) -> None:
    """`setting` makes small images anew, which loses nothing where the supplied ones are bicubic.

    One program makes those of a set, so a few stand for all.
    """
    for pair in islice((pair for pair in pairs if pair.small_digest), _COMPARED):
        bicubic = reduce(pair.large, len(pair.large) // len(pair.small))
        if np.abs(bicubic.astype(np.int16) - pair.small).max() > 1:
            raise DenseNASError(
                f"{setting} makes small images, but {pair.name} brings its own, which is not a "
                "bicubic reduction. Drop the setting, or copy the large images to a folder with no "
                "small ones beside it."
            )


def digest(pixels: np.ndarray) -> str:
    hashed = hashlib.sha256(str(pixels.shape).encode())
    hashed.update(np.ascontiguousarray(pixels).data)
    return hashed.hexdigest()[:12]


def file_stamp(path: Path) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise DenseNASError(f"{path} cannot be read: {error.strerror}. Remove it.") from error
    # Copying tools restore the time of modification, but none can restore the time of change.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
