"""Reading picture files."""

import os
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyvips
from PIL import BmpImagePlugin

from densenas.errors import DenseNASError
from densenas.tasks.sr.formats import tags

MAX_PIXELS = 500_000_000
HOT_SHARE = 0.001
"""The brightest values, which may be hot pixels, and so do not decide the depth in training."""
PROFILE = "icc-profile-data"

_DAMAGE = (pyvips.Error, OSError, SyntaxError, ValueError, LookupError, struct.error)

_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_SCAN, _JFIF = b"\xda", b"\xe0"
_SEQUENTIAL = (b"\xc0", b"\xc1")
_ALL_COEFFICIENTS = b"\x00\x3f\x00"


@dataclass(frozen=True)
class DecodedImage:
    """Upright H×W×C pixels of 8 or 16 bits: grey or RGB, and then at most one more band."""

    pixels: np.ndarray
    profile: bytes | None = None
    colour_chunks: tags.Chunks = field(default_factory=dict)
    resolution: tuple[float, float] | None = None
    """Pixels a millimetre, across and down, if the file states them."""
    has_alpha: bool = False
    """Whether there is a band after the colours and it is alpha, not infrared or a spot colour."""

    @property
    def has_extra_band(self) -> bool:
        return self.pixels.shape[2] in (2, 4)

    @property
    def colour(self) -> np.ndarray:
        return self.pixels[..., :-1] if self.has_extra_band else self.pixels


def read_picture(path: Path) -> DecodedImage:
    try:
        return _read(path)
    except _DAMAGE as error:
        cause = error.strerror if isinstance(error, OSError) else None
        problem = cause or "it is damaged, or in a format that is not supported"
        raise DenseNASError(f"{path} cannot be read: {problem}. Replace or remove it.") from error


def read_rgb(path: Path) -> np.ndarray:
    """Any picture as 8-bit RGB, which is what training and scoring see."""
    return read_rgb_alike([path])[0]


def read_rgb_alike(paths: list[Path]) -> list[np.ndarray]:
    """The same for a picture and its reductions. Those of its type are taken at its depth."""
    colours = [read_picture(path).colour for path in paths]
    first = colours[0]
    return [_rgb(c, white_of(first if c.dtype == first.dtype else c, HOT_SHARE)) for c in colours]


def white_of(colour: np.ndarray, clipped_share: float = 0) -> int:
    """The level of white. Sensors put 8, 10, 12 or 14 bits into the low end of a 16-bit file."""
    if colour.dtype == np.uint8:
        return 255
    brightest = (
        np.quantile(colour, 1 - clipped_share, method="lower")
        if clipped_share
        else colour.max(initial=0)
    )
    white = next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)
    # A dark picture that was widened from 8 bits has only multiples of 257.
    return white if white < 65535 and (colour % 257).any() else 65535


def _rgb(colour: np.ndarray, white: int) -> np.ndarray:
    if white == 65535:
        colour = (colour.astype(np.uint32) + 128) // 257
    elif colour.dtype == np.uint16:
        colour = colour.clip(max=white) // ((white + 1) // 256)
    colour = colour.astype(np.uint8, copy=False)
    return np.ascontiguousarray(np.broadcast_to(colour, (*colour.shape[:2], 3)))


def _read(path: Path) -> DecodedImage:
    with path.open("rb") as file:
        signature = file.read(12)
    if signature.startswith(b"BM"):  # libvips has no BMP codec.
        return _read_bitmap(path)
    image = _open_jpeg(path) if signature.startswith(b"\xff\xd8") else _open(path)
    loader, frames, page = image.get("vips-loader"), image.get_n_pages(), 0
    chunks: tags.Chunks = {}
    if loader.startswith("png"):  # libvips sees only the first frame of an animated PNG.
        chunks = tags.png_tags(path)
        frames = int.from_bytes(chunks.get(b"acTL", b"\1")[:4])
    elif loader.startswith("heif"):
        chunks = tags.avif_colour(path)
    elif loader.startswith("tiff"):
        pages = (tags.tiff_pictures(path) if frames > 1 else []) or list(range(frames))
        frames, page = len(pages), pages[0]
        # Its own limit of 50 MB would refuse a photograph that is stored as one strip.
        lifted = {"unlimited": True} if pyvips.at_least_libvips(8, 17) else {}
        image = _open(path, page=page, **lifted)
    _check_header(path, image.width, image.height, frames)
    stated = image.get_typeof("resolution-unit") or chunks.get(b"pHYs", b"")[8:] == b"\1"
    resolution = image.xres, image.yres
    if image.get_typeof("orientation") and image.get("orientation") > 4:  # It lies on its side.
        resolution = resolution[::-1]
    image = _in_grey_or_rgb(image, path).autorot()
    is_tiff = loader.startswith("tiff")
    return DecodedImage(
        image.numpy().reshape(image.height, image.width, image.bands),
        image.get(PROFILE) if image.get_typeof(PROFILE) else None,
        {kind: body for kind, body in chunks.items() if kind in tags.COLOUR_CHUNKS},
        resolution if stated and min(resolution) > 0.01 else None,
        has_alpha=image.bands in (2, 4) and (not is_tiff or tags.tiff_band_is_alpha(path, page)),
    )


def _open(path: Path, **options: object) -> pyvips.Image:
    # Given a source, libvips neither takes brackets in the name for options nor caches by name.
    source = pyvips.Source.new_from_file(os.fsencode(path))
    return pyvips.Image.new_from_source(source, "", fail_on="error", **options)


def _open_jpeg(path: Path) -> pyvips.Image:
    """The main picture, whatever previews or gain maps follow it."""
    # To libjpeg, corrupt data is only a warning, and it reports no warning but the first.
    # So every warning must be fatal, and the causes of the harmless ones are removed beforehand.
    data = path.read_bytes()
    if (tidy := _tidied_jpeg(data)) != data:
        return pyvips.Image.jpegload_buffer(tidy, fail_on="warning")
    source = pyvips.Source.new_from_file(os.fsencode(path))  # Unlike a buffer, it is not cached.
    return pyvips.Image.jpegload_source(source, fail_on="warning")


def _tidied_jpeg(data: bytes) -> bytes:
    """Without padding between the header's segments, or odd values in fields that are unused."""
    segments = [data[:2]]
    position, sequential = 2, False
    while found := _JPEG_SEGMENT.search(data, position):
        kind, position = found[1], found.start(2) + max(int.from_bytes(found[2]), 2)
        segment = data[found.start() : position]
        sequential |= kind in _SEQUENTIAL
        if kind == _JFIF and segment[4:9] == b"JFIF\0":
            segment = segment[:9] + b"\x01" + segment[10:]  # The major version.
        if kind == _SCAN:
            segment = segment[:-3] + _ALL_COEFFICIENTS if sequential else segment
            return b"".join([*segments, segment, data[position:]])
        segments.append(segment)
    return data


def _read_bitmap(path: Path) -> DecodedImage:
    with BmpImagePlugin.BmpImageFile(path) as bitmap:
        _check_header(path, *bitmap.size, frames=1)
        mode = {"1": "L", "P": "RGB"}.get(bitmap.mode, bitmap.mode)
        across, down = (dpi / 25.4 for dpi in bitmap.info.get("dpi", (0, 0)))
        return DecodedImage(
            np.atleast_3d(np.array(bitmap.convert(mode))),
            resolution=(across, down) if across and down else None,
            has_alpha=mode == "RGBA",
        )


def _check_header(path: Path, width: int, height: int, frames: int) -> None:
    if width * height > MAX_PIXELS:
        raise DenseNASError(
            f"{path} is {width}×{height}, and the limit is {MAX_PIXELS // 10**6} megapixels."
            " Cut it into parts."
        )
    if frames > 1:
        raise DenseNASError(f"{path} has {frames} frames or pages. Save each as a file of its own.")


def _in_grey_or_rgb(image: pyvips.Image, path: Path) -> pyvips.Image:
    if image.interpretation == "cmyk":
        depth = 16 if image.format == "ushort" else 8
        image = image.icc_transform("srgb", embedded=True, input_profile="cmyk", depth=depth)
    elif image.interpretation in ("lab", "labq", "labs"):
        image = image.colourspace("srgb")
    colours = 1 if image.interpretation in ("b-w", "grey16") else 3
    if image.format not in ("uchar", "ushort") or image.bands > colours + 1:
        raise DenseNASError(
            f"{path} has {image.bands} channels of type {image.format}."
            " Save it as grey or RGB, in 8 or 16 bits."
        )
    return image
