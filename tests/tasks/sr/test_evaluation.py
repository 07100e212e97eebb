import numpy as np
import pytest
from scipy.signal import convolve2d
from skimage.color import rgb2ycbcr

from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.data_settings import DataSettings
from densenas.tasks.sr.scoring import luminance_metrics
from densenas.tasks.sr.scoring.evaluation import ScoringSet
from densenas.tasks.sr.task import SuperResolution


def ssim_by_definition(x, y):
    bell = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    window = np.outer(bell, bell) / bell.sum() ** 2
    mx, my, xx, yy, xy = (convolve2d(z, window, "valid") for z in (x, y, x * x, y * y, x * y))
    c1, c2 = 2.55**2, 7.65**2
    structure = (2 * (xy - mx * my) + c2) / (xx - mx**2 + yy - my**2 + c2)
    return np.mean((2 * mx * my + c1) / (mx**2 + my**2 + c1) * structure)


@pytest.mark.parametrize("strip", [1, 300, 10**6])
def test_scores_follow_their_definitions_in_strips_of_any_size(photo, monkeypatch, strip):
    monkeypatch.setattr(luminance_metrics, "_PIXELS_AT_ONCE", strip)
    truth = photo(0, 47, 40)
    made = truth // 16 * 16
    x, y = (rgb2ycbcr(image)[3:-3, 3:-3, 0] for image in (made, truth))
    assert luminance_metrics.score(made, truth, border=3) == pytest.approx(
        {
            "psnr": 10 * np.log10(255**2 / np.mean((x - y) ** 2)),
            "ssim": ssim_by_definition(x, y),
            "linf": np.abs(x - y).max() / 255,
        }
    )


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_an_image_too_small_to_score_is_named(tmp_path, photo, save, scale):
    side = luminance_metrics.smallest_side(scale)
    save(tmp_path / "tiny.png", photo(0, side - 1, 40))
    with pytest.raises(DenseNASError, match="too small"):
        ScoringSet(tmp_path, scale)
    save(tmp_path / "flat.png", np.full((side, side), 9, np.uint8))
    scores = ScoringSet(tmp_path, scale).score(Bicubic(scale))
    assert (scores.images, scores.psnr) == (1, luminance_metrics.PERFECT_PSNR)
    assert "tiny.png" in scores.notes[0]


def test_a_damaged_image_is_named_before_any_model_is_scored(album):
    folder = album(range(2))
    (folder / "empty.jpg").touch()
    with pytest.raises(DenseNASError, match=r"empty\.jpg"):
        ScoringSet(folder, 2)


def test_an_image_that_was_trained_on_is_known_by_content(album, photo, save):
    task = SuperResolution(3, DataSettings(train=album([0, 1]), val=album([2], "val"), patch=8))
    folder = album([2, 3], "test")
    save(folder / "renamed.bmp", photo(1))
    scores = ScoringSet(folder, 2).score(Bicubic(2), trained_on=task.trained_on)
    assert scores.seen == ["renamed.bmp"]
    assert "renamed.bmp" in scores.notes[0]
    assert scores.psnr == pytest.approx(np.mean([s["psnr"] for s in scores.per_image.values()]))


def test_a_set_is_fingerprinted_by_content(album):
    a, b, c = (ScoringSet(album([seed], name), 2) for seed, name in [(0, "a"), (0, "b"), (1, "c")])
    assert a.fingerprint == b.fingerprint != c.fingerprint


@pytest.mark.parametrize(
    ("name", "scale", "psnr", "ssim"),
    [
        ("Set5", 2, 33.673, 0.9303),
        ("Set5", 3, 30.403, 0.8689),
        ("Set5", 4, 28.429, 0.8111),
        ("Set14", 2, 30.325, 0.8699),
        ("Set14", 3, 27.631, 0.7759),
        ("Set14", 4, 26.088, 0.7048),
    ],
)
def test_bicubic_scores_its_known_figures(outside_data, name, scale, psnr, ssim):
    scores = ScoringSet(outside_data / "test" / name, scale).score(Bicubic(scale))
    assert scores.psnr == pytest.approx(psnr, abs=0.002)
    assert scores.ssim == pytest.approx(ssim, abs=0.0002)
