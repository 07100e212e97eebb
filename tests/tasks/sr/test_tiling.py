import numpy as np
import pytest
import skimage
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import densenas
from densenas.errors import DenseNASError, Diverged
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.distillation_task import ImageDistillation
from densenas.tasks.sr.enlarging.probing import MAX_REACH, reach
from densenas.tasks.sr.enlarging.tiling import Enlarger


def plain(depth, dilation=1):
    layers = [nn.Conv2d(3, 3, 3, padding=dilation, dilation=dilation) for _ in range(depth)]
    for layer in layers:  # Blurs, so that far pixels count and nothing is clamped.
        nn.init.uniform_(layer.weight, 0, 2 / 27)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2))


def unshuffling(factor):
    mix = nn.Conv2d(3 * factor**2, 12 * factor**2, 5, padding=2)
    return nn.Sequential(nn.PixelUnshuffle(factor), mix, nn.Sigmoid(), nn.PixelShuffle(2 * factor))


class Viewing(nn.Conv2d):
    """Like many published models, it reshapes activations with `view`."""

    def __init__(self):
        super().__init__(3, 12, 3, padding=1)

    def forward(self, images):
        features = super().forward(images)
        return torch.pixel_shuffle(features.view(len(images), -1).view_as(features), 2)


def strided():
    """It takes any size, but a shift by one pixel changes what it computes."""

    class Strided(nn.Conv2d):
        def forward(self, x):
            coarse = super().forward(x).repeat_interleave(4, 2).repeat_interleave(4, 3)
            return coarse[..., : 2 * x.shape[2], : 2 * x.shape[3]].sigmoid()

    return Strided(3, 3, 3, stride=2, padding=1)


class Filtering(nn.Module):
    """Mixes each pixel with a local mean, in a way that black and white pictures would hide."""

    def __init__(self, mix):
        super().__init__()
        self.mix, self.enlarge = mix, nn.Upsample(scale_factor=2)

    def forward(self, x):
        return self.enlarge(self.mix(x, x - nn.functional.avg_pool2d(x, 9, 1, 4, False, False)))


class Windowed(nn.Upsample):
    """Like window attention that pads its input, it takes any size."""

    def __init__(self, window):
        super().__init__(scale_factor=2)
        self.window = window

    def forward(self, x):
        means = nn.functional.avg_pool2d(x, self.window, ceil_mode=True)
        spread = means.repeat_interleave(self.window, 2).repeat_interleave(self.window, 3)
        return super().forward((x + spread[..., : x.shape[2], : x.shape[3]]) / 2)


def noise(height, width, channels=3):
    return np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)


@pytest.mark.parametrize(("depth", "dilation"), [(0, 1), (5, 1), (8, 3), (11, 10)])
def test_reach_is_the_radius_of_the_receptive_field(depth, dilation):
    assert reach(plain(depth, dilation), 2, grid=8) == depth * dilation


def test_reach_sees_through_dead_relus_and_zero_weights():
    dead, zero = nn.Conv2d(3, 3, 7, padding=3), nn.Conv2d(3, 12, (1, 9), padding=(0, 4))
    nn.init.constant_(dead.bias, -100)
    nn.init.zeros_(zero.weight)
    assert reach(nn.Sequential(dead, nn.ReLU(), zero, nn.PixelShuffle(2)), 2, grid=8) == 7


def test_a_model_that_sees_everything_gets_the_widest_overlap(nearest):
    assert Enlarger(nn.Sequential(nn.GroupNorm(1, 3), nearest), 2).overlap() == MAX_REACH


@pytest.mark.parametrize(
    "make",
    [
        lambda: plain(3, 4),
        lambda: unshuffling(2),
        lambda: unshuffling(3),
        lambda: Bicubic(2),
        strided,
    ],
)
@given(height=st.integers(1, 70), width=st.integers(1, 70), tile=st.integers(9, 40))
def test_tiles_give_what_the_whole_image_gives(make, height, width, tile):
    model, pixels = make(), noise(height, width)
    tiled, whole = Enlarger(model, 2, tile)(pixels), Enlarger(model, 2)(pixels)
    assert tiled.shape == (2 * height, 2 * width, 3)
    assert np.abs(tiled.astype(int) - whole).max() <= 1


@pytest.mark.parametrize(
    "model",
    [
        Filtering(lambda x, detail: (x + 0.7 * detail).clamp(0, 1)),
        Filtering(lambda x, detail: x - detail * (detail.abs() < 0.015)),
        nn.Sequential(nn.ReflectionPad2d(12), nn.AvgPool2d(25, 1), nn.Upsample(scale_factor=2)),
        *map(Windowed, (7, 12, 16)),
    ],
    ids=["sharpening", "smoothing", "reflecting", "window 7", "window 12", "window 16"],
)
def test_tiles_leave_no_seams_in_a_photograph(model):
    pixels = skimage.data.astronaut()[:200, 150:350]
    tiled, whole = Enlarger(model, 2, 40)(pixels), Enlarger(model, 2)(pixels)
    assert np.abs(tiled.astype(int) - whole).max() <= 1


@pytest.mark.parametrize("tile", [None, 16])
def test_a_model_may_call_view(tile):
    model, twin, pixels = Viewing(), nn.Conv2d(3, 12, 3, padding=1), noise(20, 37)
    twin.load_state_dict(model.state_dict())
    expected = Enlarger(nn.Sequential(twin, nn.PixelShuffle(2)), 2)(pixels)
    assert np.abs(Enlarger(model, 2, tile)(pixels).astype(int) - expected).max() <= 1


def test_a_teacher_may_call_view():
    teacher, images = Viewing(), torch.rand(2, 3, 8, 8)
    batch = (images.contiguous(memory_format=torch.channels_last),)
    assert ImageDistillation(teacher).loss(teacher(images), batch) < 1e-6


def test_a_large_image_is_tiled_unasked(nearest):
    pixels, sides = noise(300, 900, 1), []
    nearest.register_forward_pre_hook(lambda _, inputs: sides.extend(inputs[0].shape[2:]))
    assert np.array_equal(Enlarger(nearest, 2)(pixels), pixels.repeat(2, 0).repeat(2, 1))
    assert max(sides) == 900 / 4


def test_the_model_runs_in_eval_mode_and_is_left_as_it_was(nearest):
    model, pixels = nn.Sequential(nn.Dropout(), nearest.eval()), noise(9, 9)
    assert np.array_equal(Enlarger(model, 2)(pixels)[::2, ::2], pixels)
    assert [layer.training for layer in model] == [True, False]


@pytest.mark.parametrize("model", [Bicubic(3), nn.Conv2d(1, 4, 1)])
def test_a_model_of_another_kind_is_refused(model):
    with pytest.raises(DenseNASError, match="does not enlarge RGB images ×2"):
        Enlarger(model, 2)


def test_an_output_that_is_not_finite_never_becomes_a_picture():
    model = plain(1)
    nn.init.constant_(model[0].bias, torch.nan)
    with pytest.raises(Diverged):
        Enlarger(model, 2)(noise(4, 4))


def test_tiles_never_overlap_by_more_than_the_reach():
    model, sides = plain(3), []
    enlarge = Enlarger(model, 2, tile=20)
    assert enlarge.overlap() == 3
    model.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[3]))
    enlarge(noise(1, 45))
    assert sides == [18, 21, 18]


def stripes(height, width, down, across):
    rows, columns = np.indices((height, width))
    return ((down * rows + across * columns) % 2).astype(np.uint8)[..., None].repeat(3, 2) * 255


@pytest.mark.parametrize("name", ["x2", "x4-photo"])
def test_the_overlap_is_only_what_the_bit_depth_needs(name):
    model, scale = densenas.load(name), int(name[1])
    tiled = Enlarger(model, scale, tile=32)
    assert tiled.overlap() < tiled.overlap(65535) < reach(model, scale, 8)
    harsh = [stripes(64, 16, *slope) for slope in [(0, 1), (1, 0), (1, 1)]]
    pixels = np.hstack([*harsh, skimage.data.astronaut()[80:144, 200:216]])
    for picture in (pixels, pixels.astype(np.uint16) * 257):
        assert np.abs(tiled(picture).astype(int) - Enlarger(model, scale)(picture)).max() <= 1


def watched(enlarge):
    calls = []
    enlarge.model.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("make", [lambda: densenas.load("x2"), lambda: unshuffling(2), strided])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_much_work_moves_to_onnx_runtime_within_one_level(make, dtype):
    model, top = make(), np.iinfo(dtype).max
    pixels = np.random.default_rng(0).integers(0, top, (41, 30, 3), dtype, endpoint=True)
    enlarge = Enlarger(model, 2, frozen=True)
    enlarge.expect(10**12)
    in_torch = watched(enlarge)
    assert np.abs(enlarge(pixels).astype(int) - Enlarger(model, 2)(pixels)).max() <= 1
    assert not in_torch


def test_a_small_picture_is_not_worth_onnx_runtime():
    enlarge = Enlarger(plain(1), 2, frozen=True)
    in_torch = watched(enlarge)
    enlarge(noise(9, 9))
    assert in_torch


class Choosy(Viewing):
    def forward(self, images):
        return super().forward(images if images.mean() > 0.1 else 1 - images)


def test_a_model_that_branches_on_the_picture_stays_in_pytorch():
    model, dark = Choosy(), noise(9, 9) // 16
    enlarge = Enlarger(model, 2, frozen=True)
    enlarge.expect(10**12)
    assert np.array_equal(enlarge(dark), Enlarger(model, 2)(dark))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "habit",
    [
        torch.jit.script,
        nn.Module.double,
        lambda model: nn.Sequential(nn.utils.weight_norm(model[0]), model[1]),
        lambda model: nn.Sequential(nn.utils.parametrizations.spectral_norm(model[0]), model[1]),
    ],
    ids=["script", "double", "weight norm", "parametrised"],
)
def test_any_kind_of_module_may_be_frozen(habit):
    model, pixels = habit(plain(1)), noise(9, 12)
    enlarge = Enlarger(model, 2, frozen=True)
    enlarge.expect(10**12)
    assert np.abs(enlarge(pixels).astype(int) - Enlarger(model, 2)(pixels)).max() <= 1
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("tile", [64, 150])
def test_tiles_of_a_model_with_channel_attention_are_blended(tile):
    """On a smooth picture, each tile has another mean, which this model paints."""
    model = Filtering(lambda x, _: x.mean((2, 3), keepdim=True).expand_as(x))
    ramp = np.add.outer(np.linspace(0, 127, 430), np.linspace(0, 127, 450)).astype(np.uint8)
    enlarged = Enlarger(model, 2, tile)(ramp[..., None]).astype(int)
    assert enlarged.shape == (860, 900, 1) and np.ptp(enlarged) > 40
    assert max(np.abs(np.diff(enlarged, axis=axis)).max() for axis in (0, 1)) <= 2


def test_blending_leaves_tiles_that_agree_as_they_are():
    model = Filtering(lambda x, _: x + 0 * x.mean())
    pixels = noise(230, 170)
    assert (Enlarger(model, 2, 72)(pixels) == pixels.repeat(2, 0).repeat(2, 1)).all()
