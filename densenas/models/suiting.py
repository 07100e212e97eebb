"""Which shipped model suits a file, from what the file says of its own compression."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from PIL.TiffImagePlugin import TiffImageFile

from densenas.models import PHOTO
from densenas.tasks.sr.formats.jpeg_quality import jpeg_quality

CLEAN_FROM_QUALITY = {2: 95}
"""By scale. Above ×2, a clean model draws scratches on skin even in a JPEG of quality 100."""


def suited_to(path: Path, scale: int) -> str:
    """A shipped model's name. A file that cannot be read is left for its reader to refuse."""
    clean_from = CLEAN_FROM_QUALITY.get(scale, math.inf)
    return f"x{scale}{PHOTO if _has_artefacts(path, clean_from) else ''}"


def _has_artefacts(path: Path, clean_from: float) -> bool:
    if quality := jpeg_quality(path):
        return quality < clean_from
    with suppress(OSError, SyntaxError, ValueError), path.open("rb") as file:
        head = file.read(12)
        if head[8:] == b"WEBP":
            return _is_lossy_webp(file)
        if head[4:8] == b"ftyp":  # A lossless AVIF is rare, and only its bitstream tells.
            return True
        file.seek(0)
        return "jpeg" in TiffImageFile(file).info["compression"]
    return False


def _is_lossy_webp(chunks: BinaryIO) -> bool:
    """Neither Pillow nor libvips tells which kind of chunk holds the pixels."""
    while (header := chunks.read(8))[:4] not in (b"VP8 ", b"VP8L", b""):
        size = int.from_bytes(header[4:], "little")
        chunks.seek(size + size % 2, os.SEEK_CUR)
    return header[:4] == b"VP8 "
