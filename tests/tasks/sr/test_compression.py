import pytest
import pyvips

from densenas.tasks.sr.formats.compression import jpeg_quality


@pytest.mark.parametrize("quality", [5, 30, 50, 75, 85, 95, 100])
@pytest.mark.parametrize("subsample", ["on", "off"])
def test_the_quality_is_read_whatever_the_name(tmp_path, photo, quality, subsample):
    image = pyvips.Image.new_from_array(photo(0), interpretation="srgb")
    image.jpegsave(str(tmp_path / "a.png"), Q=quality, subsample_mode=subsample, interlace=True)
    assert jpeg_quality(tmp_path / "a.png") == quality


def test_a_grey_file_has_a_quality(tmp_path, photo, save):
    assert jpeg_quality(save(tmp_path / "a.jpg", photo(0)[..., 0], quality=60)) == 60


def test_an_editors_own_tables_are_ranked_in_order(tmp_path, photo, save):
    presets = ["web_low", "web_medium", "web_high", "web_very_high", "web_maximum"]
    found = [jpeg_quality(save(tmp_path / "a.jpg", photo(0), quality=p)) for p in presets]
    assert found == sorted(set(found)) and found[0] < 60 and found[-1] > 95


def test_anything_else_says_nothing(tmp_path, photo, save):
    cut = save(tmp_path / "cut.jpg", photo(0))
    cut.write_bytes(cut.read_bytes()[:100])
    for path in (save(tmp_path / "a.jpg", photo(0), format="PNG"), cut, tmp_path / "gone.jpg"):
        assert jpeg_quality(path) is None
