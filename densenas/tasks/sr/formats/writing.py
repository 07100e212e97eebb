"""Writing a picture file band by band, while the next bands are being computed."""

import os
import shutil
import struct
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyvips
from PIL import Image

from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.tasks.sr.formats import tags
from densenas.tasks.sr.formats.reading import PROFILE, DecodedImage


@dataclass(frozen=True)
class Format:
    options: dict[str, Any]
    """Those of libvips's encoder."""
    longest_side: int = 10_000_000
    alpha: bool = False
    sixteen_bits: bool = False


# The average filter at level 2 makes smaller photographs than libvips's default, and sooner.
_PNG = Format({"compression": 2, "filter": 0x40}, alpha=True, sixteen_bits=True)
_JPEG = Format({"Q": 95, "subsample_mode": "off"}, 65_500)
_TIFF = Format({"compression": "deflate", "resunit": "inch"}, alpha=True, sixteen_bits=True)
_WEBP = Format({"lossless": True}, 16_383, alpha=True)
_BMP = Format({})
WRITABLE = {
    ".png": _PNG,
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _JPEG),
    **dict.fromkeys((".tif", ".tiff"), _TIFF),
    ".webp": _WEBP,
    ".bmp": _BMP,
}

_LARGEST_32_BIT_FILE = 4 * 10**9


def check_writable(picture: DecodedImage, scale: int, path: Path) -> None:
    """Refuses a format that cannot hold all of `picture`, once `scale` times as large."""
    if (kind := WRITABLE.get(path.suffix.lower())) is None:
        raise DenseNASError(f"{path} cannot be written. End it in one of {', '.join(WRITABLE)}.")
    height, width = (side * scale for side in picture.pixels.shape[:2])
    too_large = max(height, width) > kind.longest_side or (kind is _BMP and _vast(picture, scale))
    other_band = picture.has_extra_band and not picture.has_alpha
    tagged = tags.needs_chunks(picture.colour_chunks, picture.profile is not None)
    for lost, what, instead in [
        (picture.has_alpha and not kind.alpha, "transparency", ".png"),
        (other_band and kind is not _TIFF, "extra band, which is not alpha", ".tif"),
        (tagged and kind is not _PNG, "HDR, gamut or gamma tag", ".png"),
        (picture.pixels.itemsize > 1 and not kind.sixteen_bits, "16 bits", ".png or a .tif"),
        (too_large, f"{width}×{height} pixels", ".png or a .tif"),
    ]:
        if lost:
            raise DenseNASError(f"{path} cannot hold the picture's {what}. Write a {instead}.")


class PictureWriter:
    """Takes the rows of `picture` enlarged by `scale`, and writes them to `path` on `finish`.

    The file keeps the colour space and the printed size, and no other metadata. Until `finish`
    it has no name, so a kill leaves nothing. libvips cannot be handed rows one band at a time,
    but it streams a PNG: the bands reach it as one, uncompressed, through a pipe.
    """

    def __init__(self, picture: DecodedImage, scale: int, path: Path) -> None:
        self.path = path
        self._kind = WRITABLE[path.suffix.lower()]
        self._profile, self._colour_chunks = picture.profile, picture.colour_chunks
        self._resolution = picture.resolution and [scale * r for r in picture.resolution]
        self._other_band = picture.has_extra_band and not picture.has_alpha
        self._vast = _vast(picture, scale)
        self._deflate = zlib.compressobj(level=0)
        with ExitStack() as held:
            self._file = held.enter_context(tempfile.TemporaryFile(dir=path.parent))
            encoding = held.enter_context(ThreadPoolExecutor(1))
            reading, writing = os.pipe()
            self._pipe = held.enter_context(os.fdopen(writing, "wb", buffering=0))
            self._encoded = encoding.submit(self._encode, os.fdopen(reading, "rb"))
            self._sending = held.enter_context(ThreadPoolExecutor(1))
            self._sent = self._sending.submit(self._send, _png_header(picture, scale))
            self._held = held.pop_all()

    def add(self, rows: np.ndarray) -> None:
        """Returns at once, unless the band before is still waiting for the encoder."""
        self._sent.result()
        if self._encoded.done():
            self._encoded.result()
        self._sent = self._sending.submit(self._send_rows, rows)

    def finish(self) -> None:
        self._sent.result()
        self._send(tags.png_chunk(b"IDAT", self._deflate.flush()) + tags.png_chunk(b"IEND", b""))
        self._pipe.close()
        self._encoded.result()
        self._file.seek(0)
        with atomic(self.path, replace=False, tidy=False) as partial:
            self._copy_to(partial)

    def close(self) -> None:
        self._held.close()

    def _send_rows(self, rows: np.ndarray) -> None:
        for some in np.array_split(rows, min(len(rows), 1 + rows.nbytes // 2**20)):
            big_endian = np.ascontiguousarray(some, some.dtype.newbyteorder(">"))
            # Each line of a PNG starts with the number of its filter, and 0 is none.
            lines = np.pad(big_endian.view(np.uint8).reshape(len(some), -1), ((0, 0), (1, 0)))
            self._send(tags.png_chunk(b"IDAT", self._deflate.compress(lines.data)))

    def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        with suppress(OSError):  # The encoder has ended, and says why itself.
            while rest:
                rest = rest[self._pipe.write(rest) :]

    def _encode(self, pipe: BinaryIO) -> None:
        with pipe:
            source = pyvips.SourceCustom()
            source.on_read(pipe.read)
            image = pyvips.Image.pngload_source(source, access="sequential", fail_on="error")
            across, down = self._resolution or (1, 1)
            image = image.copy(xres=across, yres=down)
            if self._profile:
                image.set_type(pyvips.GValue.blob_type, PROFILE, self._profile)
            if self._kind is _BMP:
                self._encode_bitmap(image)
                return
            # JPEG and WebP state their resolution in EXIF, which libvips makes anew.
            keep = pyvips.enums.ForeignKeep.ICC
            if self._resolution and self._kind in (_JPEG, _WEBP):
                keep |= pyvips.enums.ForeignKeep.EXIF
            options = self._kind.options | ({"bigtiff": self._vast} if self._kind is _TIFF else {})
            target = pyvips.Target.new_to_descriptor(self._file.fileno())
            image.write_to_target(target, self.path.suffix.lower(), keep=keep, **options)

    def _encode_bitmap(self, image: pyvips.Image) -> None:
        if self._profile and image.bands == 3:  # Pillow writes no profile, which means sRGB.
            image = image.icc_transform("srgb", embedded=True)
        shape = (image.height, image.width, 3)[: 2 if image.bands == 1 else 3]
        dpi = [25.4 * r for r in self._resolution or (0, 0)]
        Image.fromarray(image.numpy().reshape(shape)).save(self._file, "BMP", dpi=dpi)

    def _copy_to(self, path: Path) -> None:
        """Puts right what libvips cannot be told: it always states a resolution, for one."""
        with path.open("wb") as out:
            if self._kind is _PNG:
                dropped = None if self._resolution else b"pHYs"
                tags.copy_png(self._file, out, self._colour_chunks, dropped)
            else:
                shutil.copyfileobj(self._file, out)
        fields: dict[str, object] = {"ExtraSamples": 0} if self._other_band else {}
        if not self._resolution:
            fields |= {"ResolutionUnit": 1, "XResolution": (1, 1), "YResolution": (1, 1)}
        if self._kind is _TIFF and fields:
            tags.set_tiff_fields(path, fields)


def _vast(picture: DecodedImage, scale: int) -> bool:
    return picture.pixels.nbytes * scale**2 > _LARGEST_32_BIT_FILE


def _png_header(picture: DecodedImage, scale: int) -> bytes:
    height, width, bands = picture.pixels.shape
    depth, colour_type = 8 * picture.pixels.itemsize, {1: 0, 2: 4, 3: 2, 4: 6}[bands]
    fields = struct.pack(">IIBB3x", width * scale, height * scale, depth, colour_type)
    return tags.PNG_SIGNATURE + tags.png_chunk(b"IHDR", fields)
