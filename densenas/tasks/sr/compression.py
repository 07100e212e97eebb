"""What a JPEG file says of its own compression. Nothing here needs torch or decodes pixels."""

import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

_SAMPLINGS = {(1, 1): "4:4:4", (2, 1): "4:2:2", (1, 2): "4:4:0", (4, 1): "4:1:1"}


@dataclass(frozen=True)
class Compression:
    quality: int
    """From 1 to 100: the libjpeg quality whose luma table is nearest to the file's."""

    chroma: str
    """4:4:4 (also for grey), 4:2:2, 4:4:0, 4:1:1, or 4:2:0 (also for anything coarser)."""


def compression_of(path: Path) -> Compression | None:
    """None unless the file is a JPEG with a readable header, whatever its suffix."""
    try:
        with JpegImageFile(path) as jpeg:
            _, across, down, table = jpeg.layer[0]
            _, chroma_across, chroma_down, _ = jpeg.layer[min(1, len(jpeg.layer) - 1)]
            steps = np.maximum(jpeg.quantization[table], 1)
            sampling = across // chroma_across, down // chroma_down
    except (OSError, SyntaxError, ValueError, LookupError, ZeroDivisionError):
        return None
    # Cameras and editors have tables of their own. Most of a picture is in the low frequencies.
    frequencies = np.add.outer(range(8), range(8)).ravel()
    distances = np.square(np.log(_libjpeg_tables() / steps)) @ (1 / (1 + frequencies))
    return Compression(int(distances.argmin()) + 1, _SAMPLINGS.get(sampling, "4:2:0"))


@cache
def _libjpeg_tables() -> np.ndarray:
    """100×64: the luma quantisation steps of each quality."""
    tables = []
    for quality in range(1, 101):
        Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
        file.seek(0)
        tables.append(JpegImageFile(file).quantization[0])
    return np.array(tables)
