"""Decoded images, kept in a private and bounded cache: one memory-mapped file for each set."""

import json
import math
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from densenas.digests import text_digest
from densenas.errors import DenseNASError
from densenas.files import atomic, cache_folder, locked
from densenas.tasks.sr.data.pairs import Pair, PairSource

FORMAT = 3
_DECODERS = min(os.cpu_count() or 1, 4)
_GIGABYTES = 10
_UNUSED_SECONDS = 30 * 24 * 3600
_ENTRY = "[0-9a-f]" * 16
"""An entry is a folder, named by a hash."""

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
        limit, built = _size_limit(), False
        try:
            with _entered(home, title if isinstance(title, Path) else None):
                try:
                    pairs = _open(index, pixels)
                except (FileNotFoundError, ValueError):  # Not built yet, or cut short since.
                    for stale in home.iterdir():
                        stale.unlink()
                    self._build(index, pixels, sources, scale)
                    pairs, built = _open(index, pixels), True
            # Only growth makes room, or sets that exceed the limit together would evict each other.
            _evict(home.parent, self._in_use, limit if built else math.inf)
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


def _size_limit() -> float:
    """In bytes."""
    given = os.environ.get("DENSENAS_CACHE_GB") or _GIGABYTES
    try:
        return float(given) * 1e9
    except ValueError:
        raise DenseNASError(f"DENSENAS_CACHE_GB must be a number, not '{given}'.") from None


@contextmanager
def _entered(entry: Path, originals: Path | None) -> Iterator[None]:
    """Makes `entry` if need be, and marks it as just used, and as a copy of `originals`."""
    for folder in (entry.parent.parent, entry.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    with locked(entry.with_suffix(".lock")):
        entry.mkdir(0o700, exist_ok=True)
        entry.chmod(0o700)
        os.utime(entry)
        if originals:
            entry.with_suffix(".from").touch(0o600)
            entry.with_suffix(".from").write_bytes(os.fsencode(originals))
        yield


def _evict(folder: Path, in_use: Collection[Path], limit: float) -> None:
    """Removes entries that are old or have lost their originals, and the oldest beyond `limit`.

    A process that has mapped an entry keeps its pixels: they only lose their name.
    """
    found = []
    for entry in folder.glob(_ENTRY):
        with suppress(OSError):  # Another process has removed it.
            status, size = entry.stat(), sum(file.stat().st_size for file in entry.iterdir())
            if status.st_mode & 0o077:
                entry.chmod(0o700)
            found.append((entry in in_use, status.st_mtime, size, entry))
    total = 0
    for is_used, last_used, size, entry in sorted(found, reverse=True):
        expired = time.time() - last_used > _UNUSED_SECONDS
        if is_used or not (expired or total + size > limit or _is_orphan(entry)):
            total += size
            continue
        with suppress(OSError), locked(entry.with_suffix(".lock"), wait=False):
            shutil.rmtree(entry)
            entry.with_suffix(".from").unlink()


def _is_orphan(entry: Path) -> bool:
    try:
        return not Path(os.fsdecode(entry.with_suffix(".from").read_bytes())).exists()
    except OSError:  # Generated images come from no folder.
        return False
