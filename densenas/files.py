"""Writing files so that no kill, full disk or other writer ever leaves half of one."""

import errno
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_TEMPORARY = re.compile(r"\.(?:partial|writer)-([0-9a-f]{32}|\d+)\b")


@contextmanager
def atomic(path: Path, *, replace: bool = True, tidy: bool = True) -> Iterator[Path]:
    """Yields a hidden path with the same suffix to write to, and moves it to `path` on success.

    Args:
        replace: if false, a `path` that exists by then is a FileExistsError.
        tidy: first remove what killed writers left beside `path`, which lists that folder.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if tidy:
        remove_abandoned(path.parent)
    with reserved(path.parent) as token:
        partial = path.with_name(f".partial-{token}{path.suffix}")
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if replace:
                partial.replace(path)
            else:
                _link_unless_taken(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def cache_folder() -> Path:
    """Where things that can be computed again are kept. It may not exist yet."""
    return Path(os.environ.get("DENSENAS_CACHE") or user_cache_path("densenas")).expanduser()


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds a lock file, and removes it afterwards. Without `wait`, raises TimeoutError if held."""
    with FileLock(path, timeout=-1 if wait else 0):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release.
                path.unlink()


@contextmanager
def reserved(folder: Path) -> Iterator[str]:
    """A token for temporary names in `folder`, whose lock shows that their writer is alive."""
    token = uuid.uuid4().hex  # Threads share a process id, and so can containers.
    with locked(folder / f".writer-{token}"):
        yield token


def remove_abandoned(folder: Path) -> bool:
    """Removes the temporary files of killed writers. Returns whether others are still at work."""
    at_work = False
    for partial in folder.glob(".*"):
        if found := _TEMPORARY.match(partial.name):
            try:
                with locked(lock := folder / f".writer-{found[1]}", wait=False):
                    if partial != lock:
                        partial.unlink(missing_ok=True)
            except TimeoutError:
                at_work = True
            except PermissionError:  # Another user's.
                continue
    return at_work


def remove_partial_files(folder: Path) -> None:
    """Those that killed processes left in `folder` and in all folders under it."""
    for parent in {hidden.parent for hidden in folder.rglob(".*")}:
        remove_abandoned(parent)


def _link_unless_taken(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError:
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        partial.rename(path)  # Memory cards and some network drives have no links.
