"""Finding the images in a folder, and which of them are reductions of which."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from densenas.errors import DenseNASError

# Some of these cannot be decoded. They are listed so as to be named, and not silently left out.
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif"),
    *(".apng", ".heic", ".heif", ".jxl", ".jp2", ".ppm", ".pgm"),
}
_CLUTTER = (".", "__MACOSX", "@eaDir")

_LARGE_FOLDER = re.compile(r"(^|[_ -])(hr|gt|gtmod\d+)$|^original$")
_SMALL_FOLDER = re.compile(r"(^|[_ -])(lr|lq)(bic|bi)?([_ -].*|x\d)?$|^(bicubic[_ -]?)?x\d$")
_LARGE_ENDING = re.compile(r"[_-](hr|gt)$")
_SMALL_ENDING = re.compile(r"([_-]?x\d)?[_-](lr|lq)([_-]?x\d)?$|[_-]?x\d$")
_SCALE = re.compile(r"x(\d)(?:[_-]l[rq])?$")

Subject = tuple[str, ...]
"""A path without its marks of size, which an original and its reductions have in common."""


@dataclass(frozen=True)
class Original:
    name: str
    path: Path
    small: Path | None


def find_images(folder: Path, *, without: Path | None = None) -> list[Path]:
    """Every image under `folder`, in order, apart from those under the folder `without`."""
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise DenseNASError(f"{folder} {problem}. Give a folder of images.")
    found: list[Path] = []
    visited = {folder.resolve(), without and without.resolve()}
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        names, folders[:] = sorted(folders), []
        for name in names:
            real = Path(parent, name).resolve()
            if real not in visited and not name.startswith(_CLUTTER):
                visited.add(real)
                folders.append(name)
        found += (Path(parent, name) for name in files if not name.startswith(_CLUTTER))
    return sorted(path for path in found if path.suffix.lower() in SUFFIXES)


def find_originals(folder: Path, scale: int) -> tuple[list[Original], list[str]]:
    """The originals under `folder`, each with its ×`scale` reduction if it has one; and notes."""
    inside = {path: path.relative_to(folder) for path in find_images(folder)}
    large, small = _by_subject(_with_siblings(folder, inside))
    originals = [
        Original(inside[path].as_posix(), path, _best_reduction(small.get(subject, {}), scale))
        for subject, paths in large.items()
        for path in [path for path in paths if "gtmod" in path.parent.name.lower()] or paths
    ]
    if not originals:
        problem = "only reduced copies" if inside else "no images"
        raise DenseNASError(f"{folder} holds {problem}. Give a folder of full-size images.")
    notes = []
    unpaired = [original.name for original in originals if not original.small]
    if small and unpaired and scale > 1:
        notes.append(f"Small ×{scale} images are missing, and computed, for {listed(unpaired)}.")
    lone = (path for subject in small if subject not in large for path in small[subject])
    if strays := [inside[path].as_posix() for path in lone if path in inside]:
        notes.append(f"Passed over as reduced copies without an original: {listed(strays)}.")
    return originals, notes


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _refuse(error: OSError) -> None:
    raise DenseNASError(f"{error.filename} cannot be read: {error.strerror}.")


def _with_siblings(folder: Path, inside: dict[Path, Path]) -> dict[Path, Path]:
    """Adds the folders of reductions that stand beside a folder such as HR."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (a link keeps its own name)
    if not _LARGE_FOLDER.search(folder.name.lower()):
        return inside
    places = {path: folder.name / place for path, place in inside.items()}
    for sibling in sorted(folder.parent.iterdir()):
        if sibling != folder and sibling.is_dir() and _SMALL_FOLDER.search(sibling.name.lower()):
            places |= {path: path.relative_to(folder.parent) for path in find_images(sibling)}
    return places


def _by_subject(
    places: dict[Path, Path],
) -> tuple[dict[Subject, list[Path]], dict[Subject, dict[Path, Path]]]:
    """Sorts files into originals and reductions, by their places in the data set."""
    subjects = {path: _subject(place) for path, place in places.items()}
    in_small_folder = {path for path, place in places.items() if _is_in_small_folder(place)}
    known = {subject for path, subject in subjects.items() if path not in in_small_folder}
    large: dict[Subject, list[Path]] = defaultdict(list)
    small: dict[Subject, dict[Path, Path]] = defaultdict(dict)
    for path, subject in subjects.items():
        bare = (*subject[:-1], _SMALL_ENDING.sub("", subject[-1]))
        if path in in_small_folder:
            small[subject if subject in known else bare][path] = places[path]
        elif bare != subject and bare in known:
            small[bare][path] = places[path]
        else:
            large[subject].append(path)
    return large, small


def _is_in_small_folder(place: Path) -> bool:
    folders = [name.lower() for name in place.parent.parts]
    # The innermost mark decides: "sets_lr_hr/HR" holds originals.
    for name in reversed(folders):
        if _LARGE_FOLDER.search(name):
            return False
        if _SMALL_FOLDER.search(name):
            return True
    return False


def _subject(place: Path) -> Subject:
    folders = (_SMALL_FOLDER.sub("", _LARGE_FOLDER.sub("", p.lower())) for p in place.parent.parts)
    return (*filter(None, folders), _LARGE_ENDING.sub("", place.stem.lower()))


def _best_reduction(reductions: dict[Path, Path], scale: int) -> Path | None:
    """Prefers a name that states the scale, then one that says bicubic."""
    ranked = []
    for path, place in reductions.items():
        names = (*place.parent.parts[-2:], place.stem)
        stated = [int(mark[1]) for name in names if (mark := _SCALE.search(name.lower()))]
        if scale > 1 and (not stated or scale in stated):
            ranked.append((not stated, "bic" not in str(place).lower(), path))
    return min(ranked)[-1] if ranked else None
