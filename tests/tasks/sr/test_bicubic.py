import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from densenas.tasks.sr.bicubic import Bicubic, reduce
from densenas.tasks.sr.formats.reading import read_rgb


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_reduction_agrees_with_pillow_away_from_the_border(scale):
    pixels = np.random.default_rng(0).integers(40, 216, (48, 600, 3), np.uint8)
    theirs = Image.fromarray(pixels).resize((600 // scale, 48 // scale), Image.BICUBIC)
    assert np.abs(reduce(pixels, scale) - np.array(theirs, int))[2:-2, 2:-2].max() <= 1


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_enlargement_agrees_with_pillow_on_a_mirrored_image(scale):
    pixels = np.random.default_rng(0).integers(70, 180, (9, 11), np.uint8)
    mirrored = Image.fromarray(np.pad(pixels, 2, "symmetric"))
    theirs = np.array(mirrored.resize((15 * scale, 13 * scale), Image.BICUBIC))
    ours = Bicubic(scale)(torch.tensor(pixels)[None, None] / 255)[0, 0] * 255
    assert (
        np.abs(ours.numpy() - theirs[2 * scale : -2 * scale, 2 * scale : -2 * scale]).max() < 1.01
    )


@given(st.integers(2, 4), st.integers(4, 20), st.integers(4, 20), st.integers(0, 255))
def test_a_flat_image_stays_flat_at_any_size(scale, height, width, level):
    small = reduce(np.full((height, width, 3), level, np.uint8), scale)
    assert np.array_equal(small, np.full((height // scale, width // scale, 3), level))


def test_reduction_gives_matlabs_files_bit_for_bit(outside_data):
    references = list(outside_data.glob("test/*/LR_bicubic/X?/*.png"))
    assert len(references) == 57
    for path in references:
        large = read_rgb(path.parents[2] / "HR" / f"{path.stem[:-2]}.png")
        assert np.array_equal(reduce(large, int(path.stem[-1])), read_rgb(path)), path
