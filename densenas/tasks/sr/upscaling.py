"""Upscaling a picture file, or a folder of them."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy import ndimage
from torch import nn

from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.cache import Progress
from densenas.tasks.sr.images import WRITABLE, Picture, check_writable, read_picture, write_picture
from densenas.tasks.sr.listing import SUFFIXES, find_images
from densenas.tasks.sr.provenance import claim
from densenas.tasks.sr.tiling import Enlarger


@dataclass(frozen=True)
class Upscaled:
    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    """Outputs that this model had made already from the same inputs."""
    failed: dict[Path, str] = field(default_factory=dict)
    """Inputs that could not be upscaled, each with a message that names it."""
    notes: list[str] = field(default_factory=list)
    """What else the user should be told."""


def upscale_path(
    model: nn.Module, scale: int, source: Path, out: Path, *, progress: Progress | None = None
) -> Upscaled:
    """Upscales a file, or a folder with its subfolders. Nothing that exists is overwritten.

    `progress` counts the tiles of a file, or the files of a folder.
    """
    source, out = Path(source), Path(out)
    if not source.exists():
        raise DenseNASError(f"{source} does not exist. Give a picture or a folder of pictures.")
    if source.is_dir():
        return _upscale_folder(Enlarger(model, scale), source, out, progress)
    target = out / _writable(Path(source.name)) if out.is_dir() or not out.suffix else out
    if os.path.lexists(target):
        raise DenseNASError(f"{target} exists already. Remove it, or give another --out.")
    _upscale_file(Enlarger(model, scale), source, target, progress)
    return Upscaled(written=[target])


def _upscale_folder(
    enlarge: Enlarger, folder: Path, out: Path, progress: Progress | None
) -> Upscaled:
    if out.resolve() == folder.resolve():
        raise DenseNASError(f"{out} is the input folder. Give another folder as --out.")
    if not out.is_dir() and (out.exists() or out.suffix.lower() in SUFFIXES):
        raise DenseNASError(f"{out} is not a folder, and {folder} is. Give a folder as --out.")
    sources, notes = find_images(folder, without=out)
    if not sources:
        problem = f"{folder} holds no images. Give a picture or a folder of pictures."
        raise DenseNASError(" ".join([problem, *notes]))
    names = {source: _writable(source.relative_to(folder)) for source in sources}
    clashing = {s for s in sources if folder / names[s] != s and os.path.lexists(folder / names[s])}
    _make_folder(out)
    claim(out, {names[s]: s for s in sources if s not in clashing}, enlarge.model, enlarge.scale)
    result = Upscaled(notes=notes)
    for done, (source, name) in enumerate(names.items(), 1):
        target = out / name
        if source in clashing:
            result.failed[source] = f"{source} and {name} would both become {target}. Rename one."
        elif os.path.lexists(target):
            result.skipped.append(target)
        else:
            try:
                _upscale_file(enlarge, source, target)
                result.written.append(target)
            except DenseNASError as error:
                result.failed[source] = str(error)
        if progress:
            progress(done, len(sources))
    return result


def _upscale_file(
    enlarge: Enlarger, source: Path, target: Path, progress: Progress | None = None
) -> None:
    picture = read_picture(source)
    check_writable(picture, target)
    _make_folder(target.parent)
    try:
        write_picture(_enlarged(picture, enlarge, progress), target)
    except MemoryError as error:
        raise DenseNASError(f"{source} is too large for the memory. Cut it into parts.") from error


def _enlarged(picture: Picture, enlarge: Enlarger, progress: Progress | None) -> Picture:
    pixels, scale = picture.pixels, enlarge.scale
    height, width, channels = pixels.shape
    out = np.empty((height * scale, width * scale, channels), pixels.dtype)
    bicubic = Enlarger(Bicubic(scale, bits=8 * pixels.itemsize), scale)
    if isinstance(enlarge.model, Bicubic):
        enlarge = bicubic  # At the picture's own depth.
    if picture.has_alpha:
        # Unlike a network, bicubic leaves what is opaque exactly opaque.
        bicubic(pixels[..., -1:], out[..., -1:])
        enlarge(_bled(picture), out[..., :-1], progress)
    else:
        enlarge(pixels, out, progress)
    return Picture(out, picture.profile)


def _bled(picture: Picture) -> np.ndarray:
    """Transparent pixels take the nearest visible colour, or their own would show as a fringe."""
    hidden = picture.pixels[..., -1] == 0
    if hidden.all() or not hidden.any():
        return picture.colour
    nearest = ndimage.distance_transform_edt(hidden, return_distances=False, return_indices=True)
    return picture.colour[tuple(nearest)]


def _writable(name: Path) -> Path:
    """Keeping the whole name keeps a.png and a.gif apart."""
    return name if name.suffix.lower() in WRITABLE else name.with_name(f"{name.name}.png")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DenseNASError(
            f"The folder {folder} cannot be made: {error.strerror}. Give another --out."
        ) from error
