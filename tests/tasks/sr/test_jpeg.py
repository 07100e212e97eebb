import numpy as np
import pytest
from PIL import Image

from densenas.errors import DenseNASError
from densenas.tasks.sr.enlarging.upscaling import upscale_path
from densenas.tasks.sr.formats.reading import read_rgb


def padded_before(marker):
    return lambda data: data.replace(marker, b"\0\0" + marker, 1)


ODDITIES = {
    "padding before a table": padded_before(b"\xff\xdb"),
    "padding before the frame": padded_before(b"\xff\xc0"),
    "padding before the scan": padded_before(b"\xff\xda"),
    "padding before the end": padded_before(b"\xff\xd9"),
    "an unknown version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2"),
    "no range of coefficients": lambda data: data.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0"),
    "a trailer": lambda data: data + b"ftypmp42" * 50,
}


@pytest.mark.parametrize("oddity", ODDITIES.values(), ids=ODDITIES)
def test_a_harmless_oddity_changes_nothing_and_hides_no_damage(tmp_path, photo, save, oddity):
    path = save(tmp_path / "a.jpg", photo(0, 128, 128))
    pixels, odd = read_rgb(path), oddity(path.read_bytes())
    assert odd != path.read_bytes()
    path.write_bytes(odd)
    assert np.array_equal(read_rgb(path), pixels)
    for damaged in (odd[:300], odd[:2000], odd[:1000] + odd[2000:]):
        path.write_bytes(damaged)
        with pytest.raises(DenseNASError, match=r"a\.jpg cannot be read"):
            read_rgb(path)


def test_a_progressive_file_with_a_thumbnail_may_be_padded(tmp_path, photo, save):
    inner = save(tmp_path / "thumbnail.jpg", photo(1, 8, 8)).read_bytes()
    path = save(tmp_path / "a.jpg", photo(0), progressive=True, comment=inner)
    pixels = read_rgb(path)
    path.write_bytes(padded_before(b"\xff\xfe")(path.read_bytes()))
    assert np.array_equal(read_rgb(path), pixels)


@pytest.mark.parametrize("mode", ["RGB", "L"], ids=["preview", "gain map"])
def test_an_embedded_second_picture_is_left_out(tmp_path, photo, save, nearest, mode):
    second = [Image.fromarray(photo(1, 16, 16)).convert(mode)]
    source = save(tmp_path / "a.jpg", photo(0), format="MPO", save_all=True, append_images=second)
    (path,) = upscale_path(nearest, 2, source, tmp_path / "out.png").written
    assert np.array_equal(read_rgb(path)[::2, ::2], read_rgb(save(tmp_path / "b.jpg", photo(0))))
