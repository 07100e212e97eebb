"""Reading and writing picture files."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyvips
from PIL import BmpImagePlugin, Image, PngImagePlugin

from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.tasks.sr.jpeg import open_jpeg

MAX_PIXELS = 500_000_000

_JPEG = {"Q": 95, "subsample_mode": "off"}
_TIFF = {"compression": "deflate"}
WRITABLE: dict[str, dict] = {
    ".png": {},
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".jpe": _JPEG,
    ".jfif": _JPEG,
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".webp": {"lossless": True},
    ".bmp": {},
}
"""The suffixes that can be written, each with its encoder's options."""

_PROFILE = "icc-profile-data"


@dataclass(frozen=True)
class Picture:
    """Upright H×W×C pixels of 8 or 16 bits: grey or RGB, and then alpha if there is any."""

    pixels: np.ndarray
    profile: bytes | None = None

    @property
    def has_alpha(self) -> bool:
        return self.pixels.shape[2] in (2, 4)

    @property
    def colour(self) -> np.ndarray:
        return self.pixels[..., :-1] if self.has_alpha else self.pixels


def read_picture(path: Path) -> Picture:
    try:
        image = _in_grey_or_rgb(_open(path), path).autorot()
        pixels = image.numpy().reshape(image.height, image.width, image.bands)
    except (pyvips.Error, OSError, SyntaxError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else None
        problem = cause or "it is damaged, or in a format that is not supported"
        raise DenseNASError(f"{path} cannot be read: {problem}. Replace or remove it.") from error
    return Picture(pixels, image.get(_PROFILE) if image.get_typeof(_PROFILE) else None)


def read_rgb(path: Path) -> np.ndarray:
    """Any picture as 8-bit RGB, which is what training and scoring see."""
    colour = read_picture(path).colour
    if colour.dtype == np.uint16:
        colour = ((colour.astype(np.uint32) + 128) // 257).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(colour, (*colour.shape[:2], 3)))


def check_writable(picture: Picture, path: Path) -> None:
    """Refuses a format that would lose the picture's alpha or depth."""
    suffix = path.suffix.lower()
    if suffix not in WRITABLE:
        raise DenseNASError(f"{path} cannot be written. End it in one of {', '.join(WRITABLE)}.")
    if picture.has_alpha and suffix not in (".png", ".tif", ".tiff", ".webp"):
        raise DenseNASError(f"{path} cannot hold the picture's transparency. Write a .png.")
    if picture.pixels.dtype == np.uint16 and suffix not in (".png", ".tif", ".tiff"):
        raise DenseNASError(f"{path} cannot hold the picture's 16 bits. Write a .png or a .tif.")


def write_picture(picture: Picture, path: Path) -> None:
    """Writes the pixels and the colour profile, and no other metadata."""
    check_writable(picture, path)
    try:
        with atomic(path) as partial:
            _encode(picture, partial)
    except (pyvips.Error, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())
        raise DenseNASError(f"{path} cannot be written: {cause}.") from error


def _open(path: Path) -> pyvips.Image:
    with path.open("rb") as file:
        signature = file.read(4)
    if signature.startswith(b"BM"):  # libvips has no BMP codec.
        with BmpImagePlugin.BmpImageFile(path) as bitmap:
            _check_header(path, *bitmap.size, frames=1)
            mode = {"1": "L", "P": "RGB"}.get(bitmap.mode, bitmap.mode)
            return _to_vips(np.atleast_3d(np.asarray(bitmap.convert(mode))))
    if signature.startswith(b"\xff\xd8"):
        image = open_jpeg(path)
    else:
        # Given a source, libvips neither takes brackets in the name for options nor caches by name.
        source = pyvips.Source.new_from_file(os.fsencode(path))
        image = pyvips.Image.new_from_source(source, "", fail_on="error")
    frames = image.get_n_pages()
    if signature == b"\x89PNG":  # libvips sees only the first frame of an animated PNG.
        with PngImagePlugin.PngImageFile(path) as png:
            frames = png.n_frames
    _check_header(path, image.width, image.height, frames)
    return image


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
    if image.format not in ("uchar", "ushort") or image.bands > 4:
        raise DenseNASError(
            f"{path} has {image.bands} channels of type {image.format}."
            " Save it as grey or RGB, in 8 or 16 bits."
        )
    return image


def _to_vips(pixels: np.ndarray) -> pyvips.Image:
    height, width, bands = pixels.shape
    deep = pixels.dtype == np.uint16
    kinds = ("grey16", "rgb16") if deep else ("b-w", "srgb")
    image = pyvips.Image.new_from_memory(
        np.ascontiguousarray(pixels).data, width, height, bands, "ushort" if deep else "uchar"
    )
    return image.copy(interpretation=kinds[bands > 2])


def _encode(picture: Picture, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".bmp":
        grey = picture.pixels.shape[2] == 1
        Image.fromarray(picture.pixels[..., 0] if grey else picture.pixels).save(path)
        return
    image = _to_vips(picture.pixels)
    if picture.profile:
        image.set_type(pyvips.GValue.blob_type, _PROFILE, picture.profile)
    target = pyvips.Target.new_to_file(os.fsencode(path))
    image.write_to_target(target, suffix, keep="icc", **WRITABLE[suffix])
