import io

import numpy as np
import pytest
import skimage
from PIL import Image, ImageCms, ImageDraw

from densenas.models.suiting import suited_to

# Its odd length tests the padding of WebP's chunks, and its end a search for a chunk's name.
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + b"VP8L VP8 "
PHOTO = Image.fromarray(skimage.data.coffee()).reduce(3)


@pytest.mark.parametrize(
    ("kind", "options", "lossy"),
    [
        ("PNG", {}, False),
        ("BMP", {}, False),
        ("GIF", {}, False),
        ("TIFF", {"compression": "tiff_lzw"}, False),
        ("TIFF", {"compression": "jpeg"}, True),
        ("WEBP", {"lossless": True}, False),
        ("WEBP", {"lossless": True, "icc_profile": PROFILE}, False),
        ("WEBP", {"quality": 60}, True),
        ("WEBP", {"quality": 60, "icc_profile": PROFILE, "xmp": b"x" * 9000}, True),
        ("WEBP", {"quality": 100}, False),
        ("AVIF", {"quality": 45, "speed": 9}, True),
        ("AVIF", {"quality": 100, "speed": 9}, False),
        ("JPEG", {"quality": 30}, True),
        ("JPEG", {"quality": 90, "subsampling": 0, "progressive": True}, True),
        ("JPEG", {"quality": 100, "subsampling": 0}, False),
    ],
)
def test_content_decides_and_not_the_suffix(tmp_path, kind, options, lossy):
    for name in ("a.png", "a.jpg"):
        PHOTO.save(tmp_path / name, kind, **options)
        assert suited_to(tmp_path / name, 2) == ("x2-photo" if lossy else "x2")


@pytest.mark.parametrize("content", [b"", b"\xff\xd8\xff", b"RIFF\0\0\0\0WEBPVP", b"II*\0\xff"])
def test_a_damaged_file_is_left_for_its_reader(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content)
    assert suited_to(tmp_path / "a.jpg", 2) == suited_to(tmp_path / "missing", 2) == "x2"


@pytest.mark.parametrize(
    ("scale", "quality", "name"), [(2, 94, "x2-photo"), (2, 95, "x2"), (4, 100, "x4")]
)
def test_the_finest_jpegs_count_as_clean(tmp_path, scale, quality, name):
    PHOTO.save(tmp_path / "a.jpg", quality=quality)
    assert suited_to(tmp_path / "a.jpg", scale) == name


@pytest.mark.parametrize("corner", [(0, 0), (3, 5), (4, 4)])
@pytest.mark.parametrize(
    ("name", "options"), [("a.png", {}), ("a.jpg", {"quality": 95}), ("a.webp", {"quality": 100})]
)
def test_a_jpeg_that_was_cropped_and_saved_again_is_known(tmp_path, corner, name, options):
    PHOTO.save(first := io.BytesIO(), "JPEG", quality=60)
    Image.open(first).crop((*corner, *PHOTO.size)).save(tmp_path / name, **options)
    assert suited_to(tmp_path / name, 2) == "x2-photo"


@pytest.mark.parametrize("zoom", [1, 2, 4, 8, 16])
def test_a_drawing_on_a_grid_is_no_jpeg(tmp_path, zoom):
    colours = np.random.default_rng(0).integers(0, 256, (192 // zoom, 192 // zoom, 3), np.uint8)
    drawing = Image.fromarray(colours.repeat(zoom, 0).repeat(zoom, 1))
    ImageDraw.Draw(drawing).text((20, 30), "A caption\nof two lines", "white")
    drawing.save(tmp_path / "a.png")
    assert suited_to(tmp_path / "a.png", 2) == "x2"
