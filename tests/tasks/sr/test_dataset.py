import shutil
import time
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from networkx import connected_components, from_numpy_array

from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import reduce
from densenas.tasks.sr.data import duplicates
from densenas.tasks.sr.data.cache import Cache
from densenas.tasks.sr.data.dataset import Dataset, read_folders
from densenas.tasks.sr.data.pairs import Pair
from densenas.tasks.sr.data_settings import DataSettings


def dataset(patch=8, **settings):
    return Dataset(DataSettings(**settings), 2, patch, Cache())


def sides(images, key="name"):
    parts = (images.weights, images.alpha, images.validation)
    return [[getattr(pair, key) for pair in part] for part in parts]


def test_every_image_is_on_one_side(album):
    weights, alpha, validation = sides(dataset(train=album(range(48), side=24)))
    assert (len(weights), len(alpha), len(validation)) == (23, 23, 2)
    assert len({*weights, *alpha, *validation}) == 48


def test_split_and_fingerprint_follow_content_and_not_names(tmp_path, album, photo, save):
    for seed in range(7):
        save(tmp_path / f"part{seed % 2}/{9 - seed}.bmp", photo(seed))
    here = dataset(train=album(range(7)))
    there = dataset(train=[tmp_path / "part1", tmp_path / "part0"], patch=12)
    assert sides(here, "digest") == sides(there, "digest")
    assert here.fingerprint == there.fingerprint != dataset(train=album(range(8))).fingerprint


def test_copies_of_a_picture_stay_together(album, photo, save):
    folder = album(range(6))
    for seed in range(6):
        shutil.copy(folder / f"{seed}.png", folder / f"{seed} copy.png")
        save(folder / f"{seed}.jpg", photo(seed, 56, 56), quality=80)
    pictures = [{name[0] for name in side} for side in sides(dataset(train=folder))]
    assert sorted(map(len, pictures)) == [1, 2, 3]


def test_the_embedded_photographs_are_each_on_one_side():
    weights, alpha, validation = map(set, sides(dataset(), "digest"))
    assert len(weights | alpha | validation) == len(weights) + len(alpha) + len(validation) == 11


def test_validation_images_are_taken_out_of_training(album):
    images = dataset(train=album(range(4)), val=album([3, 4], "val"))
    weights, alpha, validation = sides(images)
    assert sorted(weights + alpha) == ["0.png", "1.png", "2.png"]
    assert sorted(validation) == ["3.png", "4.png"]
    assert images.notes == ["Not trained on, being validation images too: 3.png."]


def test_images_smaller_than_the_patch_are_named(album, photo, save):
    folder = album(range(3))
    save(folder / "dot.png", photo(8, 1, 1))
    save(folder / "strip.png", photo(9, 15, 200))
    assert dataset(train=folder).notes == [
        "Skipped, being under the 16×16 patch: dot.png, strip.png."
    ]


@pytest.mark.parametrize(("count", "patch"), [(1, 8), (2, 8), (5, 33)])
def test_too_few_images_say_what_is_needed(album, count, patch):
    with pytest.raises(DenseNASError, match="needs 2 different pictures"):
        dataset(train=album(range(count)), patch=patch)


def test_a_reduced_copy_is_known_under_any_name(album, photo, save):
    folder = album(range(2))
    save(folder / "preview.png", reduce(photo(1), 2))
    pairs, (note,) = read_folders([folder], 2, Cache())
    assert [pair.name for pair in pairs] == ["0.png", "1.png"]
    assert "preview.png" in note


def test_small_images_are_used_if_they_fit_and_else_computed(tmp_path, photo, save):
    save(tmp_path / "hr/a.png", photo(0, 33, 41))
    save(tmp_path / "lr/a.png", photo(0, 16, 20))
    save(tmp_path / "hr/b.png", photo(1))
    save(tmp_path / "lr/b.png", photo(1, 16, 16))
    (a, b), (note,) = read_folders([tmp_path], 2, Cache())
    assert np.array_equal(a.small, photo(0, 16, 20))
    assert np.array_equal(a.large, photo(0, 33, 41)[:32, :40])
    assert np.array_equal(b.small, reduce(photo(1), 2))
    assert "b.png" in note


@pytest.mark.parametrize(
    "patches", [{"patch": 24}, {"retrain_patch": 24}, {"patch": 48, "patch_of": "large"}]
)
def test_a_picture_too_small_to_train_on_does_not_validate(album, patches):
    folder = album(range(3))
    album(range(10, 30), side=40)
    data = DataSettings(train=folder, **({"patch": 8} | patches))
    (held,) = Dataset(data, 2, 8, Cache()).validation
    assert held.large.shape == (64, 64, 3)


def frames(thumbnails):
    pixel = np.zeros((1, 1, 3), np.uint8)
    return [Pair(str(n), pixel, pixel, t, f"{n:06}") for n, t in enumerate(thumbnails)]


@given(seed=st.integers(0, 999), rows=st.integers(1, 40))
def test_pictures_are_chains_of_likeness(seed, rows):
    angles = np.random.default_rng(seed).uniform(0, 3, (40, 1))
    waves = 128 + 100 * np.sin(angles + np.arange(144) * np.pi / 72)
    thumbnails = waves.round().astype(np.uint8)
    chains = connected_components(from_numpy_array(np.corrcoef(thumbnails) > 0.995))
    with patch.object(duplicates, "_ROWS_AT_ONCE", rows):
        found = duplicates.by_picture(frames(thumbnails))
    assert [[int(p.name) for p in group] for group in found] == sorted(map(sorted, chains))


def test_thousands_of_like_frames_are_grouped_at_once():
    random = np.random.default_rng(0)
    video = frames(random.integers(250, size=144) + random.integers(3, size=(4000, 144)))
    started = time.thread_time()
    assert len(duplicates.by_picture(video)) == 1
    assert time.thread_time() - started < 2
