import io
from itertools import islice

import numpy as np
import pytest
import skimage
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import densenas
from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import Bicubic, reduce
from densenas.tasks.sr.data.degradations import degraded, degraded_pair, named
from densenas.tasks.sr.data.pairs import pair_of
from densenas.tasks.sr.data.patches import Patches
from densenas.tasks.sr.data_settings import DataSettings, Degradation
from densenas.tasks.sr.scoring.evaluation import ScoringSet
from densenas.tasks.sr.task import SuperResolution

from toys import small_asdcn

EVERYTHING = {
    "kernels": ["bicubic", "box"],
    "blur": [0.2, 1],
    "noise": [0, 9],
    "jpeg": [20, 90],
    "chroma": [420, 444],
    "blur_share": 0.5,
}


@pytest.fixture(scope="module")
def cat():
    return pair_of("cat", skimage.data.chelsea()[60:188, 120:280], 2)


@pytest.fixture(scope="module")
def task():
    return SuperResolution(2, DataSettings(batch=2, recolour=0.5, **EVERYTHING))


def saved(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options)
    return np.array(Image.open(file))


def test_a_named_jpeg_is_what_a_saved_file_holds(cat):
    assert (degraded_pair(cat, named("jpeg-75")).small == saved(cat.small)).all()
    lanczos = np.array(Image.fromarray(cat.large).resize((80, 64), Image.LANCZOS))
    made = degraded_pair(cat, named("JPEG-50 + chroma-444 + lanczos")).small
    assert (made == saved(lanczos, quality=50, subsampling=0)).all()


def test_box_is_the_mean_and_bicubic_changes_nothing(cat):
    mean = cat.large.reshape(64, 2, 80, 2, 3).mean((1, 3))
    assert np.abs(degraded_pair(cat, named("box")).small - mean).max() <= 1
    assert (degraded_pair(cat, named("bicubic")).small == cat.small).all()


def test_blur_and_noise_have_their_sigma(cat):
    smooth = skimage.filters.gaussian(cat.small, 1.5, channel_axis=2, preserve_range=True)
    assert np.abs(degraded_pair(cat, named("blur-1.5")).small - smooth)[6:-6, 6:-6].max() < 0.51
    grey = pair_of("grey", np.full((200, 200, 3), 128, np.uint8), 2)
    noisy = degraded_pair(grey, named("noise-5")).small
    assert (noisy.mean(), noisy.std()) == pytest.approx((128, 5), abs=0.1)
    assert (noisy == degraded_pair(grey, named("noise-5")).small).all()


def test_draws_cover_the_range_in_their_share(cat):
    small, large, random = cat.small[:16, :16], cat.large[:32, :32], np.random.default_rng(0)
    possible = {saved(small, quality=q).tobytes(): q for q in (30, 31, 32)} | {small.tobytes(): 0}
    chosen = Degradation(jpeg=[32, 30], jpeg_share=0.75)
    drawn = [possible[degraded(small, large, chosen, random).tobytes()] for _ in range(200)]
    assert all(30 < drawn.count(quality) < 70 for quality in possible.values())


def test_a_patch_has_jpegs_blocks_anywhere(cat):
    small = Patches([cat], 2, 32, degradation=named("jpeg-5")).cut(64, np.random.default_rng(0))
    steps = np.abs(np.diff(small.small.astype(int), axis=2)).sum((1, 3))[:, :24]
    assert set(steps.reshape(64, 3, 8).sum(1).argmax(1)) == set(range(8))


@pytest.mark.parametrize("name", ["noise-0.01", "box"])
def test_degraded_patches_keep_their_colours_and_places(cat, name):
    def batch(degradation):
        patches = Patches([cat], 2, 16, recolour=0.7, degradation=degradation)
        return patches.cut(16, np.random.default_rng(0)).finished()

    (clean, target), (small, large) = batch(Degradation()), batch(named(name))
    assert large.equal(target) and (small - clean).abs().mean() < 0.01


@settings(max_examples=10)
@given(st.sampled_from(["weights", "alpha", "all"]), st.integers(0, 99), st.integers(0, 5))
def test_a_degraded_batch_depends_on_its_number_alone(task, part, seed, number):
    reached = next(islice(task.batches_for(torch.device("cpu"), part, seed), number, None))
    assert all(map(torch.equal, reached, next(task.batches(part, seed, number))))


def test_a_degraded_training_resumes_bit_for_bit(task, tmp_path):
    def interrupt(progress):
        if progress.step == 3:
            raise KeyboardInterrupt

    def trained(**options):
        torch.manual_seed(0)
        densenas.retrain(model := small_asdcn(), task, steps=5, validations=1, **options)
        return list(model.parameters())

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("densenas.training.loop.CHECKPOINT_SECONDS", (0, 0))
        trained(checkpoint=tmp_path / "saved", callbacks=[interrupt])
    assert (tmp_path / "saved").exists()
    assert all(map(torch.equal, trained(checkpoint=tmp_path / "saved"), trained()))


def test_validation_and_alpha_are_degraded_too():
    clean, noisy = (SuperResolution(2, DataSettings(noise=noise)) for noise in (None, 20))
    assert noisy.evaluate(Bicubic(2))["psnr"] < clean.evaluate(Bicubic(2))["psnr"] - 1
    ours, theirs = (next(each.batches("alpha", 0)) for each in (noisy, clean))
    assert ours[1].equal(theirs[1]) and (ours[0] - theirs[0]).std() > 15 / 255


def test_a_kernel_does_not_replace_small_images_of_ones_own(album, photo, save):
    folder = album(range(4))
    for seed in range(4):
        save(folder / f"{seed}x2.png", photo(seed, 32, 32))
    SuperResolution(2, DataSettings(train=folder, jpeg=80))
    for data in ({"train": folder}, {"val": folder}):
        with pytest.raises(DenseNASError, match="brings its own"):
            SuperResolution(2, DataSettings(**data, kernels="box"))
    with pytest.raises(DenseNASError, match="brings its own"):
        ScoringSet(folder, 2, degradation=named("box"))


def test_supplied_bicubic_reductions_change_nothing(tmp_path, photo, save):
    for seed in range(4):
        save(tmp_path / "alone" / f"{seed}.png", photo(seed))
        save(tmp_path / "set" / "HR" / f"{seed}.png", photo(seed))
        save(tmp_path / "set" / "LR_bicubic" / "X2" / f"{seed}x2.png", reduce(photo(seed), 2))
    folders = tmp_path / "alone", tmp_path / "set" / "HR"
    sets = [ScoringSet(folder, 2, degradation=named("box")) for folder in folders]
    assert sets[0].score(Bicubic(2)).per_image == sets[1].score(Bicubic(2)).per_image
    data = [DataSettings(train=folder, patch=8, kernels="box", zooms=0.8) for folder in folders]
    assert all(map(torch.equal, *(next(SuperResolution(2, d).batches("all", 0)) for d in data)))


@pytest.mark.parametrize(
    "name", ["", "jpeg", "jpeg-0", "jpeg-7.5", "jpg-75", "box+lanczos", "blur-nan", "chroma-444"]
)
def test_a_wrong_name_is_refused(name):
    with pytest.raises(DenseNASError, match="is no degradation"):
        named(name)


@pytest.mark.parametrize("value", [[1, 2, 3], [], True, "high", [50, 101]])
def test_a_wrong_range_is_refused(value):
    with pytest.raises(DenseNASError, match="jpeg"):
        DataSettings(jpeg=value)
