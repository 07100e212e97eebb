import shutil

import numpy as np
import pytest

from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import reduce
from densenas.tasks.sr.cache import Cache
from densenas.tasks.sr.dataset import Dataset, read_folders
from densenas.tasks.sr.settings import DataSettings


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
