"""What a JPEG file says of its own compression. Nothing here needs torch or decodes pixels."""

import io
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile


def jpeg_quality(path: Path) -> int | None:
    """From 1 to 100: the libjpeg quality whose luma table is nearest to the file's.

    None unless the file is a JPEG with a readable header, whatever its suffix.
    """
    try:
        with JpegImageFile(path) as jpeg:
            *_, table = jpeg.layer[0]
            steps = np.maximum(jpeg.quantization[table], 1)
    except (OSError, SyntaxError, ValueError, LookupError):
        return None
    # Cameras and editors have tables of their own. Most of a picture is in the low frequencies.
    frequencies = np.add.outer(range(8), range(8)).ravel()
    distances = np.square(np.log(_libjpeg_tables() / steps)) @ (1 / (1 + frequencies))
    return int(distances.argmin()) + 1


@cache
def _libjpeg_tables() -> np.ndarray:
    """100×64: the luma quantisation steps of each quality."""
    tables = []
    for quality in range(1, 101):
        Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
        file.seek(0)
        tables.append(JpegImageFile(file).quantization[0])
    return np.array(tables)
