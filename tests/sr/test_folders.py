import pytest

from densenas.errors import DenseNASError
from densenas.sr.folders import find_images, find_originals


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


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
def test_layouts_are_paired_from_wherever_the_user_points(tmp_path, names, aim):
    root = tmp_path / "Set"
    touch(root, *names)
    folder = {"above": tmp_path, "parent": root, "originals": root / names[0].split("/")[0]}[aim]
    originals, notes = find_originals(folder, 2)
    assert [(o.path, o.small) for o in originals] == [(root / names[0], root / names[1])]
    assert notes == []


def test_two_sets_keep_their_own_small_images(tmp_path):
    touch(tmp_path, "a/HR/1.png", "a/LR/1.png", "b/HR/1.png", "b/LR/1.png")
    originals, _ = find_originals(tmp_path, 2)
    assert [o.small for o in originals] == [tmp_path / "a/LR/1.png", tmp_path / "b/LR/1.png"]


def test_a_name_that_only_looks_reduced_is_an_original(tmp_path):
    touch(tmp_path, "box2.png", "clr/a.png")
    assert [o.name for o in find_originals(tmp_path, 2)[0]] == ["box2.png", "clr/a.png"]


def test_missing_and_stray_small_images_are_named(tmp_path):
    touch(tmp_path, "HR/a.png", "HR/b.png", "LR/X2/ax2.png", "LR/X2/cx2.png")
    _, (missing, stray) = find_originals(tmp_path, 2)
    assert "HR/b.png" in missing and "a.png" not in missing
    assert "cx2.png" in stray


def test_clutter_and_loops_are_passed_over(tmp_path):
    touch(tmp_path, "A.PNG", ".DS_Store", "._A.png", "Thumbs.db", "a.txt", "__MACOSX/A.png")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "A.PNG"]


@pytest.mark.parametrize(
    ("name", "problem"),
    [("gone", "not exist"), ("empty", "no images"), ("a.png", "a file"), ("set", "only reduced")],
)
def test_a_useless_folder_is_refused(tmp_path, name, problem):
    touch(tmp_path, "empty/notes.txt", "a.png", "set/LR/a.png")
    with pytest.raises(DenseNASError, match=problem):
        find_originals(tmp_path / name, 2)
