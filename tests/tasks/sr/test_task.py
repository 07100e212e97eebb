import subprocess
import sys
from itertools import islice, permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import Bicubic, reduce
from densenas.tasks.sr.data.dithering import dither
from densenas.tasks.sr.data.pairs import pair_of
from densenas.tasks.sr.data.patches import Patches
from densenas.tasks.sr.data_settings import DataSettings, LossSettings
from densenas.tasks.sr.distillation_task import ImageDistillation
from densenas.tasks.sr.scoring.evaluation import ScoringSet
from densenas.tasks.sr.task import SuperResolution


@pytest.fixture(scope="module")
def task():
    return SuperResolution()


def levels(images):
    return (images * 255).round().byte().permute(0, 2, 3, 1).numpy()


def network():
    return nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.BatchNorm2d(12), nn.PixelShuffle(2))


@given(st.sampled_from(["weights", "alpha", "all"]), st.integers(-9, 2**70), st.integers(0, 12))
def test_a_batch_depends_on_part_seed_and_number_alone(task, part, seed, number):
    reached = next(islice(task.batches(part, seed), number, None))
    assert all(map(torch.equal, reached, next(task.batches(part, seed, number))))
    ahead = task.batches_for(torch.device("cpu"), part, seed, number // 2)
    assert all(map(torch.equal, reached, next(islice(ahead, number - number // 2, None))))
    other_part = "all" if part == "weights" else "weights"
    for other in [(other_part, seed, number), (part, seed + 1, number), (part, seed, number + 1)]:
        assert not torch.equal(reached[0], next(task.batches(*other))[0])


def test_batches_still_come_when_no_pool_takes_work(task, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    batch = next(task.batches_for(torch.device("cpu"), "all", 0))
    assert all(map(torch.equal, batch, next(task.batches("all", 0))))


@given(st.integers(2, 4), st.integers(40, 60), st.integers(40, 60), st.integers(0, 99))
def test_small_and_large_patches_show_the_same_place(scale, height, width, seed):
    random = np.random.default_rng(seed)
    pair = pair_of("noise", random.integers(40, 216, (height, width, 3), np.uint8), scale)
    small, large = map(levels, Patches([pair], scale, 10).cut(4, random).finished())
    for ours, whole in zip(small, large, strict=True):
        # A turn swaps the two passes of the reduction, and so their rounding.
        assert np.abs(reduce(whole, scale) - ours.astype(int))[2:-2, 2:-2].max() <= 1


def test_patches_come_from_every_place_in_all_eight_symmetries():
    pixels = np.arange(3 * 4 * 3, dtype=np.uint8).reshape(3, 4, 3)
    crops = [pixels[y : y + 2, x : x + 2] for y in range(2) for x in range(3)]
    turned = {
        np.rot90(c, k).tobytes() for crop in crops for c in (crop, crop[::-1]) for k in range(4)
    }
    drawn, _ = Patches([pair_of("", pixels, 1)], 1, 2).cut(600, np.random.default_rng(0)).finished()
    assert {patch.tobytes() for patch in levels(drawn)} == turned


def test_recolouring_gives_both_patches_one_of_twelve_looks():
    colour = (10, 20, 30)
    patches = Patches([pair_of("", np.full((8, 8, 3), colour, np.uint8), 2)], 2, 4, recolour=0.6)
    small, large = (
        levels(x)[:, 0, 0] for x in patches.cut(900, np.random.default_rng(0)).finished()
    )
    assert np.array_equal(small, large)
    assert set(map(tuple, small.tolist())) == {
        *permutations(colour),
        *permutations((245, 235, 225)),
    }
    assert (small == colour).all(1).mean() == pytest.approx(0.4 + 0.6 / 12, abs=0.05)


def test_of_three_candidates_the_most_detailed_is_taken():
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    pairs = [pair_of("", pixels, 2) for pixels in (noise, np.zeros_like(noise))]
    small, large = Patches(pairs, 2, 4, candidates=3).cut(900, np.random.default_rng(0)).finished()
    assert torch.equal(small.any((1, 2, 3)), large.any((1, 2, 3)))
    assert small.any((1, 2, 3)).float().mean() == pytest.approx(1 - 0.5**3, abs=0.04)


def test_zooms_add_the_reduced_images_that_hold_a_patch(album, photo):
    data = DataSettings(train=album(range(2)), val=album([7], "val"), batch=300, patch=15)
    task = SuperResolution(2, data.but(zooms=[0.5, 0.25]))
    halves = [reduce(photo(seed), 2) for seed in range(2)]
    crops = {half[y : y + 30, x : x + 30].sum() for half in halves for y in (0, 2) for x in (0, 2)}
    drawn = levels(next(task.batches("all", 0))[1])
    assert np.mean([patch.sum() in crops for patch in drawn]) == pytest.approx(0.5, abs=0.1)
    assert task.trained_on == SuperResolution(2, data).trained_on


def test_zooms_are_refused_where_they_would_replace_the_users_small_images(tmp_path, photo, save):
    for seed in range(3):
        save(tmp_path / "hr" / f"{seed}.png", photo(seed))
        save(tmp_path / "lr" / f"{seed}.png", photo(seed)[::2, ::2])
    with pytest.raises(DenseNASError, match="brings its own"):
        SuperResolution(2, DataSettings(train=tmp_path, patch=8, zooms=0.8))


def test_the_patch_can_be_measured_on_the_large_image(album):
    data = DataSettings(train=album(range(3)), batch=2, patch=48, patch_of="large")
    small, large = next(SuperResolution(3, data).batches("all", 0))
    assert (small.shape, large.shape) == ((2, 3, 16, 16), (2, 3, 48, 48))


def test_generated_patches_train_only_the_weights(tmp_path, photo, save):
    for seed in range(3):
        save(tmp_path / f"{seed}.png", photo(seed)[..., 0])
    data = DataSettings(train=tmp_path, batch=400, patch=8)
    plain, mixed = SuperResolution(2, data), SuperResolution(2, data.but(generated=0.25))

    def coloured(task, part):
        return (next(task.batches(part, 0))[1].std(dim=1).sum(dim=(1, 2)) > 0.01).float().mean()

    assert coloured(mixed, "weights") == pytest.approx(0.25, abs=0.06)
    assert coloured(mixed, "alpha") == coloured(plain, "all") == 0
    assert mixed.evaluate(Bicubic(2)) == plain.evaluate(Bicubic(2))


@pytest.mark.parametrize(("beta", "expected"), [(0, 0.05), (1, 0.6), (0.5, 0.325)])
def test_the_largest_error_is_taken_for_each_image(beta, expected):
    target, output = torch.zeros(2, 2, 3, 2, 2)
    output[0, 0, 0, 0], output[1, 2, 1, 1] = 0.4, -0.8
    loss = SuperResolution(loss=LossSettings(beta=beta)).loss(output, (target, target))
    assert float(loss) == pytest.approx(expected)


def test_a_model_of_another_scale_is_refused(task):
    with pytest.raises(DenseNASError, match="scale"):
        task.batch_loss(Bicubic(3), next(task.batches("all", 0)))


def test_validation_scores_small_images_as_evaluation_does(album):
    val = album([7, 8], "val", side=51)
    task = SuperResolution(2, DataSettings(train=album(range(2)), val=val))
    model = network().double()
    scores = ScoringSet(val, 2).score(model)
    assert task.evaluate(model) == {"psnr": scores.psnr, "ssim": scores.ssim, "linf": scores.linf}
    assert task.describe() == "2 training and 2 validation images"


def test_validation_shows_the_model_only_a_crop_of_a_large_image(album, nearest):
    task = SuperResolution(2, DataSettings(train=album(range(2)), val=album([7], "val", 1000)))
    sides = []
    nearest.register_forward_pre_hook(lambda _, inputs: sides.extend(inputs[0].shape[2:]))
    task.evaluate(nearest)
    assert max(sides) == 144


def test_distillation_feeds_the_images_as_they_are(album, photo):
    data = DataSettings(train=album(range(3), side=24), patch=24)
    (images,) = next(ImageDistillation(network(), 2, data).batches("all", 0))
    assert {p.sum() for p in levels(images)} <= {photo(seed, 24, 24).sum() for seed in range(3)}


def test_distillation_aims_at_a_frozen_copy_of_the_teacher(album):
    data, model = DataSettings(train=album(range(3))), network()
    task = ImageDistillation(model, 2, data)
    batch = next(task.batches("all", 0))
    assert model.training
    assert task.batch_loss(model.eval(), batch) == 0
    assert task.evaluate(model) == {"psnr": 100, "ssim": pytest.approx(1), "linf": 0}
    model[1].bias.data += 0.1
    assert task.batch_loss(model, batch).item() == pytest.approx(0.1)
    assert task.batch_loss(model.double(), (batch[0].double(),)).item() == pytest.approx(0.1)
    assert ImageDistillation(model, 2, data).fingerprint() != task.fingerprint()


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_teacher_may_have_the_older_weight_norm(album):
    teacher = nn.Sequential(nn.utils.weight_norm(nn.Conv2d(3, 12, 1)), nn.PixelShuffle(2))
    task = ImageDistillation(teacher, 2, DataSettings(train=album(range(3))))
    assert task.batch_loss(teacher, next(task.batches("all", 0))) < 1e-6


@pytest.mark.parametrize(
    "values",
    [{"batch": 0}, {"patch": 10**6}, {"batch": 999, "retrain_patch": 999}, {"generated": 2}],
)
def test_absurd_settings_are_refused(values):
    with pytest.raises(DenseNASError, match=next(iter(values))):
        DataSettings(**values)


def test_settings_import_nothing_heavy():
    code = (
        "import sys, densenas.tasks.sr.data_settings; print({'torch', 'pyvips'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_chroma_weight_scales_errors_of_colour_alone():
    def loss(*error):
        output, target = torch.tensor(error).view(1, 3, 1, 1), torch.zeros(1, 3, 1, 1)
        return float(task.loss(output, (None, target)))

    task = SuperResolution(loss=LossSettings(chroma=0.25))
    assert loss(0.3, 0.3, 0.3) == pytest.approx(0.3)
    assert loss(0.587, -0.299, 0.0) == pytest.approx(0.25 * (0.587 + 0.299) / 3)


def test_the_fourier_loss_is_the_l1_of_the_errors_spectrum():
    output, target = torch.rand(2, 2, 3, 8, 8)
    error = (output - target).numpy()
    spectrum = np.fft.fft2(error)[..., :5] / 8
    expected = np.abs(error).mean() + 3 * np.abs([spectrum.real, spectrum.imag]).mean()
    loss = SuperResolution(loss=LossSettings(fourier=3)).loss(output, (None, target))
    assert float(loss) == pytest.approx(expected, rel=1e-5)


@given(scale=st.integers(1, 4), side=st.integers(4, 20), seed=st.integers(0, 10**6))
def test_dithering_paints_one_place_of_both_patches_in_two_inks(scale, side, seed):
    small = np.full((side, side, 3), (1, 2, 254), np.uint8)
    large = small.repeat(scale, 0).repeat(scale, 1)
    dither(small, large, np.random.default_rng(seed))
    assert (large == np.kron(small, np.ones((scale, scale, 1), np.uint8))).all()
    assert len({*map(tuple, small.reshape(-1, 3))} - {(1, 2, 254)}) in (1, 2)


def test_a_dithered_patch_teaches_its_colour_alone():
    task = SuperResolution(data=DataSettings(dithered=0.5, batch=16))
    batch = _, large, is_dithered = next(task.batches_for(torch.device("cpu"), "all", 0))
    share, marks = float(is_dithered.float().mean()), is_dithered.view(-1, 1, 1, 1)
    assert 0.2 < share < 0.8
    _, plain = next(task.batches("all", 0))  # as shrinking calibrates on them
    assert (large != plain).flatten(1).any(1).equal(is_dithered)
    assert task.loss(large + 0.1, batch) == pytest.approx(0.1 * (1 - share))
    tint = torch.tensor([0.587, -0.299, 0]).view(1, 3, 1, 1)
    assert task.loss(large + marks * tint, batch) == pytest.approx(share * (0.587 + 0.299) / 3)
