"""Keeping the cache private and bounded. An entry is a folder, named by a hash."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from densenas.errors import DenseNASError
from densenas.files import locked

_GIGABYTES = 10
_UNUSED_SECONDS = 30 * 24 * 3600
_ENTRY = "[0-9a-f]" * 16


def size_limit() -> float:
    """In bytes."""
    given = os.environ.get("DENSENAS_CACHE_GB") or _GIGABYTES
    try:
        return float(given) * 1e9
    except ValueError:
        raise DenseNASError(f"DENSENAS_CACHE_GB must be a number, not '{given}'.") from None


@contextmanager
def entered(entry: Path, originals: Path | None) -> Iterator[None]:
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


def evict(folder: Path, in_use: Collection[Path], limit: float) -> None:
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
