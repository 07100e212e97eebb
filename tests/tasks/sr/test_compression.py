import pytest
import pyvips

from densenas.tasks.sr.compression import Compression, compression_of


@pytest.mark.parametrize("quality", [5, 30, 50, 75, 85, 95, 100])
@pytest.mark.parametrize(("subsample", "chroma"), [("on", "4:2:0"), ("off", "4:4:4")])
def test_quality_and_chroma_are_read_whatever_the_name(tmp_path, photo, quality, subsample, chroma):
    image = pyvips.Image.new_from_array(photo(0), interpretation="srgb")
    image.jpegsave(str(tmp_path / "a.png"), Q=quality, subsample_mode=subsample, interlace=True)
    assert compression_of(tmp_path / "a.png") == Compression(quality, chroma)


def test_other_samplings(tmp_path, photo, save):
    assert compression_of(save(tmp_path / "a.jpg", photo(0), subsampling=1)).chroma == "4:2:2"
    assert compression_of(save(tmp_path / "b.jpg", photo(0)[..., 0])) == Compression(75, "4:4:4")


def test_an_editors_own_tables_are_ranked_in_order(tmp_path, photo, save):
    presets = ["web_low", "web_medium", "web_high", "web_very_high", "web_maximum"]
    found = [compression_of(save(tmp_path / "a.jpg", photo(0), quality=p)).quality for p in presets]
    assert found == sorted(set(found)) and found[0] < 60 and found[-1] > 95


def test_anything_else_says_nothing(tmp_path, photo, save):
    cut = save(tmp_path / "cut.jpg", photo(0))
    cut.write_bytes(cut.read_bytes()[:100])
    for path in (save(tmp_path / "a.jpg", photo(0), format="PNG"), cut, tmp_path / "gone.jpg"):
        assert compression_of(path) is None
