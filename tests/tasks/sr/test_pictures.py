import os
import struct
import zlib

import numpy as np
import pytest
import pyvips
import tifffile
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from torch import nn

from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.enlarging.upscaling import upscale_path
from densenas.tasks.sr.formats.reading import read_picture, read_rgb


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


FORMATS = [".png", ".jpg", ".tif", ".webp", ".bmp"]


def stated_dpi(path):
    """Pillow gives a TIFF with no unit no dpi, and leaves a WebP's in its EXIF."""
    image = opened(path)
    if path.suffix == ".webp":
        return tuple(float(image.getexif().get(tag, 0)) for tag in (282, 283))
    if path.suffix == ".jpg" and "exif" in image.info:
        return tuple(float(image.getexif()[tag]) for tag in (282, 283))
    return tuple(map(float, image.info.get("dpi", (0, 0))))


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("source", ["in.png", "in.jpg", "in.tif", "in.bmp"])
def test_the_printed_size_is_kept(tmp_path, photo, save, upscaled, source, suffix):
    path = upscaled(save(tmp_path / source, photo(0, 8, 8), dpi=(300, 150)), suffix)
    assert stated_dpi(path) == pytest.approx((600, 300), abs=0.1)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("source", ["in.png", "in.jpg", "in.tif", "in.webp"])
def test_no_resolution_is_invented(tmp_path, photo, save, upscaled, source, suffix):
    path = upscaled(save(tmp_path / source, photo(0, 8, 8)), suffix)
    assert stated_dpi(path) == (0, 0)
    assert read_picture(path).resolution is None


def test_resolution_turns_with_the_picture_and_brings_no_place(tmp_path, photo, save, upscaled):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "my home"}
    path = upscaled(save(tmp_path / "in.jpg", photo(0), dpi=(300, 150), exif=exif), ".jpg")
    assert stated_dpi(path) == pytest.approx((300, 600), abs=0.1)
    assert b"my home" not in path.read_bytes()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def tagged(path, *chunks):
    data = path.read_bytes()
    path.write_bytes(data[:33] + b"".join(chunks) + data[33:])
    return path


REC_2020 = struct.pack(">8I", 31270, 32900, 70800, 29200, 17000, 79700, 13100, 4600)
TAGS = {
    "PQ": [chunk(b"cICP", bytes([9, 16, 0, 1])), chunk(b"cLLI", struct.pack(">II", 10**7, 10**6))],
    "P3": [chunk(b"cICP", bytes([12, 13, 0, 1]))],
    "narrow range": [chunk(b"cICP", bytes([1, 1, 0, 0]))],
    "linear": [chunk(b"gAMA", struct.pack(">I", 100_000))],
    "chromaticities": [chunk(b"cHRM", REC_2020)],
}


@pytest.mark.parametrize("chunks", TAGS.values(), ids=TAGS)
def test_a_colour_tag_is_kept_or_the_format_refused(tmp_path, photo, save, upscaled, chunks):
    source = tagged(save(tmp_path / "in.png", photo(0)), *chunks)
    path = upscaled(source)
    assert all(path.read_bytes().partition(b"IDAT")[0].count(each) == 1 for each in chunks)
    assert np.array_equal(opened(path), doubled(photo(0)))
    with pytest.raises(DenseNASError, match=r"gamut or gamma tag\. Write a \.png"):
        upscaled(source, ".tif")


@pytest.mark.parametrize("tag", [(b"cICP", b"\1\x0d\0\1"), (b"gAMA", struct.pack(">I", 45455))])
def test_a_tag_that_says_srgb_bars_no_format(tmp_path, photo, save, upscaled, tag):
    assert upscaled(tagged(save(tmp_path / "in.png", photo(0)), chunk(*tag)), ".jpg").exists()


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("points", [(9, 16), (9, 18), (12, 13), (1, 13)])
def test_an_avifs_code_points_reach_the_png(tmp_path, photo, upscaled, mode, points):
    Image.fromarray(photo(0)).convert(mode).save(source := tmp_path / "in.avif")
    before, _, after = source.read_bytes().partition(b"nclx")
    source.write_bytes(before + b"nclx" + struct.pack(">HH", *points) + after[4:])
    kept = chunk(b"cICP", bytes([*points, 0, 1])) in upscaled(source).read_bytes()
    assert kept == (points != (1, 13))


def test_a_bitmap_gets_the_colours_that_the_profile_meant(tmp_path, upscaled):
    colour = pyvips.Image.new_from_array(np.full((4, 4, 3), (220, 60, 40), np.uint8))
    wide = colour.copy(interpretation="srgb").icc_transform("p3", input_profile="srgb")
    wide.pngsave(str(tmp_path / "in.png"))
    result = opened(upscaled(tmp_path / "in.png", ".bmp"))
    assert result.getpixel((0, 0)) == pytest.approx((220, 60, 40), abs=2)


@pytest.mark.parametrize("colours", [1, 3])
def test_a_band_that_is_not_alpha_hides_nothing(tmp_path, photo, upscaled, colours):
    infrared = np.zeros((64, 64, 1), np.uint8)
    infrared[:, 32:] = 200
    pixels, source = np.dstack([photo(0)[..., :colours], infrared]), tmp_path / "in.tif"
    kind = "rgb" if colours == 3 else "minisblack"
    tifffile.imwrite(source, pixels, photometric=kind, extrasamples=["unspecified"])
    with tifffile.TiffFile(upscaled(source, ".tif")) as result:
        assert result.pages[0].extrasamples == (0,)
        assert np.array_equal(result.asarray()[..., :-1], doubled(pixels[..., :-1]))
        assert result.asarray()[9, [9, 99], -1].tolist() == [0, 200]
    with pytest.raises(DenseNASError, match="not alpha"):
        upscaled(source, ".png")


def test_several_grey_bands_are_not_taken_for_colours(tmp_path, photo):
    tifffile.imwrite(tmp_path / "a.tif", photo(0), photometric="minisblack", planarconfig="contig")
    with pytest.raises(DenseNASError, match="3 channels"):
        read_picture(tmp_path / "a.tif")


@pytest.mark.parametrize("squeezed", [False, True])
def test_long_text_and_a_large_profile_are_no_damage(tmp_path, photo, save, upscaled, squeezed):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "edited " * 300_000, zip=squeezed)
    small = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = struct.pack(">I", 1_200_000) + small.ljust(1_200_000, b"\0")[4:]
    source = save(tmp_path / "in.png", photo(0), pnginfo=text, icc_profile=profile)
    result = read_picture(upscaled(source))
    assert np.array_equal(result.pixels, doubled(photo(0))) and result.profile == profile


@pytest.mark.parametrize("order", [1, -1], ids=["after", "before"])
def test_a_tiffs_preview_is_no_page(tmp_path, photo, order):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for pixels, is_preview in [(photo(0), 0), (photo(0, 16, 16), 1)][::order]:
            file.write(pixels, photometric="rgb", subfiletype=is_preview)
    assert np.array_equal(read_rgb(tmp_path / "a.tif"), photo(0))


def test_a_large_tiff_in_one_strip_is_no_damage(tmp_path):
    pixels, stored = np.ones((5200, 5200), np.uint16), {"level": 0}
    tifffile.imwrite(
        tmp_path / "a.tif", pixels, compression="zlib", compressionargs=stored, rowsperstrip=5200
    )
    assert np.array_equal(read_picture(tmp_path / "a.tif").pixels[..., 0], pixels)


@pytest.mark.parametrize(("suffix", "width"), [(".webp", 8192), (".jpg", 32_751)])
def test_a_formats_size_limit_is_found_before_the_work(tmp_path, save, nearest, suffix, width):
    source = save(tmp_path / "in.png", np.zeros((1, width), np.uint8))
    with pytest.raises(DenseNASError, match=f"cannot hold the picture's {2 * width}×2 pixels"):
        upscale_path(nearest, 2, source, tmp_path / f"out{suffix}", progress=pytest.fail)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_sensors_bits_in_a_deeper_file_keep_every_level(tmp_path, save, bits):
    levels = np.arange(256).reshape(16, 16)
    source = save(tmp_path / "a.png", np.round(levels * (2**bits - 1) / 255).astype(np.uint16))
    assert np.array_equal(read_rgb(source)[..., 0], levels)


def test_a_dark_picture_widened_from_eight_bits_stays_dark(tmp_path, save):
    levels = np.arange(12, dtype=np.uint16).reshape(3, 4)
    assert np.array_equal(read_rgb(save(tmp_path / "a.png", levels * 257))[..., 0], levels)


def test_the_network_sees_twelve_bits_at_their_full_range(tmp_path, save, upscaled, nearest):
    pixels = np.array([[100, 2000, 4095]], np.uint16)
    model = nn.Sequential(nearest, nn.Threshold(0.25, 0))
    result = opened(upscaled(save(tmp_path / "in.png", pixels), model=model))
    assert np.array_equal(result, doubled([[0, 2000, 4095]]))


def test_a_hot_pixel_does_not_decide_the_depth(tmp_path, save):
    levels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    levels[-1, -1] = 65535
    read = read_rgb(save(tmp_path / "a.png", levels))
    assert np.array_equal(read[..., 0].ravel(), np.arange(4096) // 16)
