import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import reduce
from densenas.tasks.sr.data.cache import Cache
from densenas.tasks.sr.data.dataset import read_folders
from densenas.tasks.sr.data.folders import find_layout
from densenas.tasks.sr.formats.listing import find_images
from densenas.tasks.sr.formats.reading import read_rgb


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def read(folder):
    pairs, notes = read_folders([folder], 2, Cache())
    return {pair.name: pair for pair in pairs}, notes


LAYOUTS = [
    ("HR/baby.png", "LR_bicubic/X2/babyx2.png", "LR_bicubic/X3/babyx3.png"),
    (
        "DIV2K_train_HR/0001.png",
        "DIV2K_train_LR_bicubic/X2/0001x2.png",
        "DIV2K_train_LR_unknown/X2/0001x2.png",
    ),
    ("GTmod12/baby.png", "LRbicx2/baby.png", "LRbicx4/baby.png", "original/baby.png"),
    ("hr/cats/a.png", "lr/cats/a.jpg"),
    ("hr/box2.png", "lr/box2.png"),
    ("HR/baby.png", "X2/baby.png", "X4/baby.png"),
    ("photos/baby.png", "photos/babyx2.png", "photos/baby_x4.png"),
    ("set/img_001_SRF_2_HR.png", "set/img_001_SRF_2_LR.png"),
]


@pytest.mark.parametrize("names", LAYOUTS, ids=lambda names: names[1])
@pytest.mark.parametrize("aim", ["above", "parent", "originals"])
def test_layouts_are_paired_from_wherever_the_user_points(tmp_path, photo, save, names, aim):
    root = tmp_path / "Set"
    for name, side in zip(names, (64, 32, 16, 64), strict=False):
        save(root / name, photo(0, side, side))
    folder = {"above": tmp_path, "parent": root, "originals": root / names[0].split("/")[0]}[aim]
    pairs, notes = read(folder)
    ((name, pair),) = pairs.items()
    assert folder / name == root / names[0]
    assert np.array_equal(pair.small, read_rgb(root / names[1]))
    assert all("baby_x4.png" in note or "original/baby.png" in note for note in notes)


def test_two_sets_keep_their_own_small_images(tmp_path):
    touch(tmp_path, "a/HR/1.png", "a/LR/1.png", "b/HR/1.png", "b/LR/1.png")
    originals = find_layout(tmp_path, 2).originals
    assert [o.small for o in originals] == [tmp_path / "a/LR/1.png", tmp_path / "b/LR/1.png"]


@pytest.mark.parametrize(
    "sides",
    [
        {"box2.png": 64, "clr/a.png": 64},
        {"fo.png": 64, "ma.png": 64, "max1.png": 64, "max2.png": 64},
        {"cat.png": 100, "cat_x2.png": 50, "cat_x3.png": 200},
        {"a_HR.png": 64, "a_LR.png": 32},
    ],
    ids=" ".join,
)
def test_a_name_that_only_looks_reduced_is_an_original(tmp_path, photo, save, sides):
    for seed, (name, side) in enumerate(sides.items()):
        save(tmp_path / name, photo(seed, side, side))
    pairs, notes = read(tmp_path)
    assert (list(pairs), notes) == (list(sides), [])
    assert all(np.array_equal(pair.small, reduce(pair.large, 2)) for pair in pairs.values())


def test_a_larger_copy_is_no_reduction_whatever_its_name(tmp_path, photo, save):
    save(tmp_path / "cat.png", photo(0))
    save(tmp_path / "cat_x2.png", photo(0, 128, 128))
    pairs, (note,) = read(tmp_path)
    assert list(pairs) == ["cat_x2.png"] and "cat.png" in note


def test_unused_reductions_beside_an_original_are_named(tmp_path, photo, save):
    for name, side in {"a.png": 66, "ax2.png": 33, "ax3.png": 22, "a_lr.png": 50}.items():
        save(tmp_path / name, photo(0, side, side))
    pairs, notes = read(tmp_path)
    assert list(pairs) == ["a.png"] and np.array_equal(pairs["a.png"].small, photo(0, 33, 33))
    assert notes == ["Passed over as reductions of the images beside them: a_lr.png, ax3.png."]


def test_a_small_image_of_another_picture_is_named_and_not_used(tmp_path, photo, save):
    save(tmp_path / "HR/a.png", photo(0))
    save(tmp_path / "LR/ax2.png", photo(1, 32, 32))
    pairs, notes = read(tmp_path)
    assert np.array_equal(pairs["HR/a.png"].small, reduce(photo(0), 2))
    assert notes == ["Not the same pictures as their originals, so computed anew: ax2.png."]


@pytest.mark.parametrize("flat", [False, True])
def test_a_degraded_small_image_is_still_its_originals(tmp_path, photo, save, flat):
    large = np.full((256, 256, 3), 99, np.uint8) if flat else photo(0, 256, 256)
    noise = np.random.default_rng(0).normal(0, 15, (128, 128, 3))
    small = gaussian_filter(large, (2, 2, 0))[::2, ::2] + noise
    save(tmp_path / "HR/a.png", large)
    path = save(tmp_path / "LR/a.jpg", small.clip(0, 255).round().astype(np.uint8), quality=30)
    pairs, notes = read(tmp_path)
    assert np.array_equal(pairs["HR/a.png"].small, read_rgb(path)) and notes == []


def test_missing_stray_and_unread_images_are_named(tmp_path, photo, save):
    save(tmp_path / "GTmod12/a.png", photo(0))
    save(tmp_path / "GTmod12/b.png", photo(1))
    save(tmp_path / "LR/X2/ax2.png", photo(0, 32, 32))
    touch(tmp_path, "LR/X2/cx2.png", "original/a.png", "d.NEF")
    _, (unread, uncropped, stray, missing) = read(tmp_path)
    assert "d.NEF" in unread and "original/a.png" in uncropped and "cx2.png" in stray
    assert "GTmod12/b.png" in missing and "a.png" not in missing


def test_clutter_and_loops_are_passed_over(tmp_path):
    touch(tmp_path, "A.PNG", ".DS_Store", "._A.png", "Thumbs.db", "a.txt", "__MACOSX/A.png")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == ([tmp_path / "A.PNG"], [])


@pytest.mark.parametrize(
    ("name", "problem"),
    [("gone", "not exist"), ("empty", "no images"), ("a.png", "a file"), ("set", "only reduced")],
)
def test_a_useless_folder_is_refused(tmp_path, name, problem):
    touch(tmp_path, "empty/notes.txt", "a.png", "set/LR/a.png")
    with pytest.raises(DenseNASError, match=problem):
        find_layout(tmp_path / name, 2)
