"""What the names in a folder suggest: which images are reductions of which."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from densenas.errors import DenseNASError
from densenas.tasks.sr.data.pairs import SourceImage
from densenas.tasks.sr.formats.listing import find_images
from densenas.text import listed

_LARGE_FOLDER = re.compile(r"(^|[_ -])(hr|gt|gtmod\d+)$|^original$")
_SMALL_FOLDER = re.compile(r"(^|[_ -])(lr|lq)(bic|bi)?([_ -].*|x\d)?$|^(bicubic[_ -]?)?x\d$")
_LARGE_ENDING = re.compile(r"[_-](hr|gt)$")
_SMALL_ENDING = re.compile(r"([_-]?x\d)?[_-](lr|lq)([_-]?x\d)?$|[_-]?x\d$")
_SCALE = re.compile(r"x(\d)(?:[_-]l[rq])?$")

Scene = tuple[str, ...]
"""A path without its marks of size, which an original and its reductions have in common."""

Reductions = dict[Scene, dict[Path, Path]]
"""The files of each scene, with their places in the data set."""


@dataclass(frozen=True)
class FolderLayout:
    originals: list[SourceImage]
    has_small_folders: bool
    notes: list[str]


def find_layout(folder: Path, scale: int) -> FolderLayout:
    """What may be originals under `folder`, each with what may be its ×`scale` reduction."""
    images, notes = find_images(folder)
    inside = {path: path.relative_to(folder) for path in images}
    names = {path: place.as_posix() for path, place in inside.items()}
    large, small, beside = _by_scene(_with_siblings(folder, inside))
    if not large:
        problem = "only reduced copies" if inside else "no images"
        raise DenseNASError(
            " ".join([f"{folder} holds {problem}. Give a folder of full-size images.", *notes])
        )
    chosen = {
        scene: [path for path in paths if "gtmod" in path.parent.name.lower()] or paths
        for scene, paths in large.items()
    }
    originals: list[SourceImage] = []
    for scene, paths in chosen.items():
        apart = _best_reduction(small.get(scene, {}), scale)
        reduction = apart or _best_reduction(beside.get(scene, {}), scale)
        bare = _bare(scene)
        namesakes = tuple(names[path] for path in chosen.get(bare, []) if bare != scene)
        originals += (SourceImage(names[p], p, reduction, not apart, namesakes) for p in paths)
    if uncropped := [names[p] for key in large for p in large[key] if p not in chosen[key]]:
        notes.append(f"Passed over for their namesakes in GTmod: {listed(uncropped)}.")
    lone = (path for scene in small if scene not in large for path in small[scene])
    if strays := [names[path] for path in lone if path in inside]:
        notes.append(f"Passed over as reduced copies without an original: {listed(strays)}.")
    return FolderLayout(originals, bool(small), notes)


def _with_siblings(folder: Path, inside: dict[Path, Path]) -> dict[Path, Path]:
    """Adds the folders of reductions that stand beside a folder such as HR."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (a link keeps its own name)
    if not _LARGE_FOLDER.search(folder.name.lower()):
        return inside
    places = {path: folder.name / place for path, place in inside.items()}
    for sibling in sorted(folder.parent.iterdir()):
        if sibling != folder and sibling.is_dir() and _SMALL_FOLDER.search(sibling.name.lower()):
            found = {path: path.relative_to(folder.parent) for path in find_images(sibling)[0]}
            places |= {path: place for path, place in found.items() if _is_in_small_folder(place)}
    return places


def _by_scene(
    places: dict[Path, Path],
) -> tuple[dict[Scene, list[Path]], Reductions, Reductions]:
    """Possible originals; files in folders of reductions; and originals named like reductions."""
    scenes = {path: _scene(place) for path, place in places.items()}
    in_small_folder = {path for path, place in places.items() if _is_in_small_folder(place)}
    known = {scene for path, scene in scenes.items() if path not in in_small_folder}
    large: dict[Scene, list[Path]] = defaultdict(list)
    small: Reductions = defaultdict(dict)
    beside: Reductions = defaultdict(dict)
    for path, scene in scenes.items():
        bare = _bare(scene)
        if path in in_small_folder:
            small[scene if scene in known else bare][path] = places[path]
        else:
            large[scene].append(path)
            if bare != scene:
                beside[bare][path] = places[path]
    return large, small, beside


def _bare(scene: Scene) -> Scene:
    return (*scene[:-1], _SMALL_ENDING.sub("", scene[-1]))


def _is_in_small_folder(place: Path) -> bool:
    folders = [name.lower() for name in place.parent.parts]
    # The innermost mark decides: "sets_lr_hr/HR" holds originals.
    for name in reversed(folders):
        if _LARGE_FOLDER.search(name):
            return False
        if _SMALL_FOLDER.search(name):
            return True
    return False


def _scene(place: Path) -> Scene:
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
