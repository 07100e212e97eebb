"""Finding the images in a folder, and naming what is passed over."""

import os
from pathlib import Path

from densenas.errors import DenseNASError
from densenas.text import listed

# Some of these cannot be decoded. They are listed so as to be named, and not silently left out.
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif"),
    *(".apng", ".dib", ".heic", ".heif", ".jxl", ".jp2", ".ppm", ".pgm"),
}
# These get a note and no error, since most are kept beside a JPEG or PNG of the same picture.
_OTHER_PICTURES = {
    *(".tga", ".pcx", ".pbm", ".pnm", ".pam", ".pfm", ".qoi", ".sgi", ".ras", ".xbm", ".xpm"),
    *(".j2k", ".j2c", ".jpf", ".jpx", ".jxr", ".jif", ".jps", ".mpo", ".hif", ".exr", ".hdr"),
    *(".psd", ".psb", ".xcf", ".svg", ".eps", ".ico", ".icns", ".dds", ".dpx", ".dcm", ".fits"),
    *(".raw", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2"),
    *(".pef", ".srw"),
}
_CLUTTER = (".", "__MACOSX", "@eaDir")

MARKER = ".densenas-upscaled.json"
"""Lies in each folder that was filled by upscaling another."""


def find_images(folder: Path, *, without: Path | None = None) -> tuple[list[Path], list[str]]:
    """Every image under `folder`, in order, apart from those under `without`; and notes."""
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise DenseNASError(f"{folder} {problem}. Give a folder of images.")
    found: list[Path] = []
    upscaled: list[Path] = []
    visited = {folder.resolve(), without and without.resolve()}
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        if MARKER in files and Path(parent) != folder:
            upscaled.append(Path(parent))
            folders.clear()
            continue
        names, folders[:] = sorted(folders), []
        for name in names:
            real = Path(parent, name).resolve()
            if real not in visited and not name.startswith(_CLUTTER):
                visited.add(real)
                folders.append(name)
        found += (Path(parent, name) for name in files if not name.startswith(_CLUTTER))
    found.sort()
    others = [path for path in found if path.suffix.lower() in _OTHER_PICTURES]
    passed = {"as the output of upscale": upscaled, "being in formats that are not read": others}
    notes = [
        f"Passed over, {why}: {listed([path.relative_to(folder).as_posix() for path in paths])}."
        for why, paths in passed.items()
        if paths
    ]
    return [path for path in found if path.suffix.lower() in SUFFIXES], notes


def _refuse(error: OSError) -> None:
    raise DenseNASError(f"{error.filename} cannot be read: {error.strerror}.")
