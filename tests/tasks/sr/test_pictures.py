import os
import struct
import zlib

import numpy as np
import pytest
import pyvips
from PIL import ExifTags, Image, ImageCms

from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.images import read_picture, read_rgb
from densenas.tasks.sr.upscaling import upscale_path


@pytest.fixture
def upscaled(tmp_path, nearest):
    def run(source, suffix=".png", model=nearest):
        (path,) = upscale_path(model, 2, source, tmp_path / f"out{suffix}").written
        return path

    return run


def doubled(pixels):
    return np.asarray(pixels).repeat(2, 0).repeat(2, 1)


def opened(path):
    with Image.open(path) as image:
        image.load()
        return image


@pytest.mark.parametrize(
    ("suffix", "mode", "becomes"),
    [
        *[(suffix, "1", "L") for suffix in (".png", ".tif", ".bmp")],
        *[(suffix, "L", "L") for suffix in (".png", ".tif", ".bmp")],
        *[(suffix, "P", "RGB") for suffix in (".png", ".tif", ".bmp")],
        *[(suffix, "RGB", "RGB") for suffix in (".png", ".tif", ".bmp", ".webp")],
        *[(suffix, "LA", "LA") for suffix in (".png", ".tif")],
        *[(suffix, "RGBA", "RGBA") for suffix in (".png", ".tif", ".webp")],
    ],
)
def test_each_kind_keeps_its_kind_and_colours(tmp_path, photo, upscaled, suffix, mode, becomes):
    image = Image.fromarray(photo(0, 5, 7)).convert(mode)
    if "A" in mode:
        image.putalpha(200)
    image.save(tmp_path / f"in{suffix}", lossless=True)
    result = opened(upscaled(tmp_path / f"in{suffix}", suffix))
    assert result.mode == becomes
    assert np.array_equal(result, doubled(image.convert(becomes)))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_sixteen_bits_stay_sixteen(tmp_path, save, upscaled, suffix):
    pixels = np.random.default_rng(0).integers(0, 2**16, (5, 7), np.uint16)
    source = save(tmp_path / f"in{suffix}", pixels)
    assert np.array_equal(opened(upscaled(source, suffix)), doubled(pixels))
    assert np.array_equal(read_rgb(source), np.dstack([np.round(pixels / 257)] * 3))


def test_bicubic_keeps_sixteen_bits_too(tmp_path, save, upscaled):
    source = save(tmp_path / "in.png", np.full((1, 1), 1000, np.uint16))
    assert np.array(opened(upscaled(source, model=Bicubic(2)))).tolist() == [[1000] * 2] * 2


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_transparent_black_leaves_no_dark_fringe(tmp_path, upscaled, mode):
    image = Image.new("P", (16, 16))
    image.putpalette([0, 0, 0, 250, 240, 30])
    image.paste(1, (4, 4, 12, 12))
    image.info["transparency"] = 0
    image.convert(mode).save(tmp_path / "in.png")
    result = np.array(opened(upscaled(tmp_path / "in.png", model=Bicubic(2))))
    assert (result[16, 16, 3], result[0, 0, 3]) == (255, 0)
    assert (result[result[..., 3] > 0][:, :3] == (250, 240, 30)).all()


def test_cmyk_becomes_rgb(tmp_path, upscaled):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "red.jpg")
    result = opened(upscaled(tmp_path / "red.jpg", ".jpg"))
    red, green, blue = result.getpixel((8, 8))
    assert red > 200 and green < 70 and blue < 70
    assert result.info["icc_profile"][16:20] == b"RGB "


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_rotation_is_applied_profile_kept_place_dropped(tmp_path, photo, save, upscaled, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "my home"}
    source = save(tmp_path / "in.jpg", photo(0, 40, 60), exif=exif, icc_profile=profile)
    path = upscaled(source, suffix)
    result = opened(path)
    assert np.abs(np.array(result, int) - doubled(np.rot90(opened(source), -1))).mean() < 3
    assert result.info["icc_profile"] == profile
    assert b"my home" in source.read_bytes() and b"my home" not in path.read_bytes()
    assert pyvips.Image.new_from_file(path).autorot().width == 80


@pytest.mark.parametrize("suffix", [".png", ".gif", ".webp", ".tif"])
def test_several_frames_are_refused(tmp_path, photo, save, suffix):
    more = [Image.fromarray(photo(1))]
    with pytest.raises(DenseNASError, match="2 frames"):
        read_picture(save(tmp_path / f"a{suffix}", photo(0), save_all=True, append_images=more))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".gif", ".webp", ".tif", ".bmp"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
def test_a_truncated_file_is_named_and_nothing_printed(tmp_path, photo, save, capfd, suffix, share):
    path = save(tmp_path / f"cut{suffix}", photo(0))
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(DenseNASError, match=f"cut{suffix} cannot be read"):
        read_picture(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_hole_in_the_middle_of_a_file_is_noticed(tmp_path, photo, save, suffix):
    path = save(tmp_path / f"hole{suffix}", photo(0, 128, 128))
    data = path.read_bytes()
    path.write_bytes(data[:1000] + data[2000:])
    with pytest.raises(DenseNASError, match="damaged"):
        read_picture(path)


def test_too_many_pixels_are_refused_from_the_header(tmp_path, photo, save):
    path = save(tmp_path / "vast.png", photo(0))
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 30_000, 30_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(DenseNASError, match="30000×30000, and the limit is 500 megapixels"):
        read_picture(path)


def test_floating_point_pixels_are_refused(tmp_path, save):
    with pytest.raises(DenseNASError, match="8 or 16 bits"):
        read_picture(save(tmp_path / "a.tif", np.ones((4, 4), np.float32)))


def test_pngsuite_keeps_size_kind_and_colours(outside_data, tmp_path, nearest):
    result = upscale_path(nearest, 2, outside_data / "files/pngsuite", tmp_path)
    assert (len(result.written), result.failed) == (161, {})
    for path in result.written:
        source = outside_data / "files/pngsuite" / path.name
        data = source.read_bytes()
        depth, kind = data[24:26]
        alpha = 4 if b"tRNS" in data else kind & 4
        assert tuple(path.read_bytes()[24:26]) == (max(depth, 8), kind & 2 | alpha), path.name
        theirs, ours = opened(source), read_picture(path)
        # Of 16 bits, Pillow keeps all in plain grey, and otherwise the high byte.
        if theirs.mode == "I;16":
            expected, colour = doubled(theirs)[..., None], ours.colour
        else:
            expected = doubled(theirs.convert("RGBA"))[..., :3]
            colour = ours.colour >> (8 if depth == 16 else 0)
        visible = doubled(read_picture(source).pixels[..., -1] > 0) if alpha else ...
        assert (colour == expected)[visible].all(), path.name
