import pytest
import skimage
from PIL import Image, ImageCms

from densenas.models.suiting import suited_to

# Its odd length tests the padding of WebP's chunks, and its end a search for a chunk's name.
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + b"VP8L VP8 "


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
        ("WEBP", {}, True),
        ("WEBP", {"icc_profile": PROFILE}, True),
        ("AVIF", {}, True),
        ("JPEG", {"quality": 30}, True),
        ("JPEG", {"quality": 90, "subsampling": 0, "progressive": True}, True),
        ("JPEG", {"quality": 100, "subsampling": 0}, False),
    ],
)
def test_content_decides_and_not_the_suffix(tmp_path, kind, options, lossy):
    for name in ("a.png", "a.jpg"):
        Image.fromarray(skimage.data.chelsea()[:32, :32]).save(tmp_path / name, kind, **options)
        assert suited_to(tmp_path / name, 2) == ("x2-photo" if lossy else "x2")


@pytest.mark.parametrize("content", [b"", b"\xff\xd8\xff", b"RIFF\0\0\0\0WEBPVP", b"II*\0\xff"])
def test_a_damaged_file_is_left_for_its_reader(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content)
    assert suited_to(tmp_path / "a.jpg", 2) == suited_to(tmp_path / "missing", 2) == "x2"


@pytest.mark.parametrize(
    ("scale", "quality", "name"),
    [(2, 94, "x2-photo"), (2, 95, "x2"), (3, 100, "x3-photo"), (4, 100, "x4-photo")],
)
def test_the_finest_jpegs_count_as_clean_only_at_x2(tmp_path, scale, quality, name):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", quality=quality)
    assert suited_to(tmp_path / "a.jpg", scale) == name
