"""Which shipped model suits a file, by its compression and by traces of an earlier JPEG."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from densenas.errors import DenseNASError
from densenas.models import PHOTO
from densenas.tasks.sr.formats.compression import bytes_as_jpeg, jpeg_grid_strength, jpeg_quality
from densenas.tasks.sr.formats.reading import read_rgb

# Each is about where the two models score alike on crops of DIV2K, at ×2 and at ×4.
CLEAN_FROM_QUALITY = 95
CLEAN_UNDER_GRID = 0.17
"""Clean photographs have under 0.1, those of quality 90 about this, and those of 60 over 0.2."""
CLEAN_FROM_SIZE = 0.65
"""Of a WebP or AVIF file, over that of its picture as a JPEG of quality 90."""


def suited_to(path: Path, scale: int) -> str:
    """A shipped model's name. A file that cannot be read is left for its reader to refuse."""
    with suppress(DenseNASError, OSError, MemoryError, Image.DecompressionBombError):
        return f"x{scale}{PHOTO if _has_artefacts(path) else ''}"
    return f"x{scale}"


def _has_artefacts(path: Path) -> bool:
    if (jpeg_quality(path) or CLEAN_FROM_QUALITY) < CLEAN_FROM_QUALITY:
        return True
    rgb = read_rgb(path)
    if jpeg_grid_strength(rgb) >= CLEAN_UNDER_GRID:
        return True
    with path.open("rb") as file:
        head = file.read(12)
        if not (head[4:8] == b"ftyp" or (head[8:] == b"WEBP" and _is_lossy_webp(file))):
            return False
    with Image.open(path) as image:  # These smooth their blocks' edges, so their size must tell.
        metadata = sum(len(value) for value in image.info.values() if isinstance(value, bytes))
    return path.stat().st_size - metadata < CLEAN_FROM_SIZE * bytes_as_jpeg(rgb)


def _is_lossy_webp(chunks: BinaryIO) -> bool:
    """Neither Pillow nor libvips tells which kind of chunk holds the pixels."""
    while (header := chunks.read(8))[:4] not in (b"VP8 ", b"VP8L", b""):
        size = int.from_bytes(header[4:], "little")
        chunks.seek(size + size % 2, os.SEEK_CUR)
    return header[:4] == b"VP8 "
