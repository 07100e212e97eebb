import numpy as np
import pytest
from PIL import Image
from torch import nn


@pytest.fixture(scope="session")
def photo():
    """Makes smooth RGB pixels, unlike those of any other seed."""

    def make(seed, height=64, width=64):
        coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
        return np.array(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))

    return make


@pytest.fixture(scope="session")
def save():
    """Writes pixels with Pillow, which shares no code with the decoder under test."""

    def write(path, pixels, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, **options)
        return path

    return write


@pytest.fixture
def album(tmp_path, photo, save):
    """Makes a folder with one photo for each seed."""

    def make(seeds, name="album", side=64):
        for seed in seeds:
            save(tmp_path / name / f"{seed}.png", photo(seed, side, side))
        return tmp_path / name

    return make


@pytest.fixture
def nearest():
    return nn.Upsample(scale_factor=2)
