"""Decoded images, kept in one memory-mapped file for each set of them."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from densenas.digests import text_digest
from densenas.errors import DenseNASError
from densenas.files import atomic, cache_folder
from densenas.tasks.sr.data.cache_entries import entered, evict, size_limit
from densenas.tasks.sr.data.pairs import Pair, PairSource

FORMAT = 3
_DECODERS = min(os.cpu_count() or 1, 4)

Progress = Callable[[int, int], None]
"""Is told how many things are done, and how many there are."""


@dataclass(frozen=True)
class Cache:
    folder: Path | None = None
    progress: Progress | None = None
    _in_use: set[Path] = field(default_factory=set, compare=False)

    def pairs(self, title: str | Path, sources: Sequence[PairSource], scale: int) -> list[Pair]:
        """The sources' pairs, decoded unless they already are. They replace others of `title`.

        A path as `title` is the folder of the originals: the copies go when it does.
        """
        root = self.folder or cache_folder()
        home = Path(root).expanduser() / "images" / text_digest([str(title), scale])
        stamp = text_digest([FORMAT, *(source.stamp() for source in sources)])
        index, pixels = home / f"{stamp}.json", home / f"{stamp}.pixels"
        self._in_use.add(home)
        limit, built = size_limit(), False
        try:
            with entered(home, title if isinstance(title, Path) else None):
                try:
                    pairs = _open(index, pixels)
                except (FileNotFoundError, ValueError):  # Not built yet, or cut short since.
                    for stale in home.iterdir():
                        stale.unlink()
                    self._build(index, pixels, sources, scale)
                    pairs, built = _open(index, pixels), True
            # Only growth makes room, or sets that exceed the limit together would evict each other.
            evict(home.parent, self._in_use, limit if built else math.inf)
        except OSError as error:
            raise DenseNASError(
                f"Decoded images cannot be kept in {root}: {error.strerror}."
                " Name another folder in DENSENAS_CACHE or data.cache."
            ) from error
        return pairs

    def _build(self, index: Path, pixels: Path, sources: Sequence[PairSource], scale: int) -> None:
        entries = []
        with atomic(pixels) as partial, partial.open("wb") as file:
            partial.chmod(0o600)
            file.write(bytes([FORMAT]))  # An empty file cannot be mapped.

            def stored(image: np.ndarray) -> tuple[int, ...]:
                start = file.tell()
                file.write(image.tobytes())
                return start, *image.shape

            for pair in self._decoded(sources, scale):
                large = stored(pair.large)
                small = stored(pair.small) if scale > 1 else large
                thumbnail = pair.thumbnail.tobytes().hex()
                entries.append(
                    vars(pair) | {"large": large, "small": small, "thumbnail": thumbnail}
                )
        with atomic(index) as partial:
            partial.touch(0o600)
            partial.write_text(json.dumps(entries), encoding="utf-8")

    def _decoded(self, sources: Sequence[PairSource], scale: int) -> Iterator[Pair]:
        """Reads to the end even after a failure, so that all damaged files are named at once."""
        failures = []
        with ThreadPoolExecutor(_DECODERS) as pool:
            for first in range(0, len(sources), _DECODERS):
                few = sources[first : first + _DECODERS]
                for done, job in enumerate([pool.submit(s.read, scale) for s in few], first + 1):
                    try:
                        yield job.result()
                    except DenseNASError as error:
                        failures.append(str(error))
                    if self.progress:
                        self.progress(done, len(sources))
        if failures := list(dict.fromkeys(failures)):  # Two sources can share a file.
            more = f"\n{len(failures) - 20} more cannot be used." if len(failures) > 20 else ""
            raise DenseNASError("\n".join(failures[:20]) + more)


def _open(index: Path, pixels: Path) -> list[Pair]:
    entries = json.loads(index.read_text(encoding="utf-8"))
    mapped = np.asarray(np.memmap(pixels, mode="r"))  # A plain array is much quicker to slice.

    def image(start: int, *shape: int) -> np.ndarray:
        return mapped[start : start + math.prod(shape)].reshape(shape)

    def arrays(entry: dict[str, Any]) -> dict[str, Any]:
        return {
            "large": image(*entry["large"]),
            "small": image(*entry["small"]),
            "thumbnail": np.frombuffer(bytes.fromhex(entry["thumbnail"]), np.uint8),
        }

    return [Pair(**entry | arrays(entry)) for entry in entries]
