import numpy as np
import pytest
from PIL import Image

from densenas.errors import DenseNASError
from densenas.sr.upscaling import upscale_path


def test_a_folder_is_mirrored_under_any_names(tmp_path, photo, save, nearest):
    names = [
        "a.png",
        "a.jpg",
        "été 1/猫.PNG",
        "b[Q=1].png",
        "[red]/<&>%d.JPG",
        "HR/a.png",
        "LR/a.png",
    ]
    for name in [*names, "a.gif"]:
        save(tmp_path / "in" / name, photo(0, 3, 5))
    for name in [".DS_Store", "._a.png", "Thumbs.db", "notes.txt"]:
        (tmp_path / "in" / name).write_text("clutter")
    calls, out = [], tmp_path / "out [1]"
    result = upscale_path(nearest, 2, tmp_path / "in", out, progress=lambda *c: calls.append(c))
    assert set(result.written) == {out / name for name in [*names, "a.gif.png"]}
    assert set(result.written) == {path for path in out.rglob("*") if path.is_file()}
    assert (result.failed, calls[-1]) == ({}, (8, 8))
    for path in result.written:
        with Image.open(path) as image:
            assert image.size == (10, 6)


def test_a_second_pass_overwrites_nothing_and_reads_no_output(album, nearest):
    folder = album([0])
    (first,) = upscale_path(nearest, 2, folder, folder / "big").written
    first.write_text("edited")
    result = upscale_path(nearest, 2, album([1]), folder / "big")
    assert (result.written, result.skipped) == ([folder / "big/1.png"], [first])
    assert first.read_text() == "edited"


def test_a_damaged_file_is_named_and_the_rest_done(tmp_path, album, nearest):
    folder = album(range(3))
    (folder / "1.png").write_text("not a picture")
    result = upscale_path(nearest, 2, folder, tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["0.png", "2.png"]
    assert "1.png cannot be read" in result.failed[folder / "1.png"]


def test_two_inputs_never_share_an_output(tmp_path, photo, save, nearest):
    gif, _ = (save(tmp_path / "in" / name, photo(0)) for name in ("a.gif", "a.gif.png"))
    result = upscale_path(nearest, 2, tmp_path / "in", tmp_path / "out")
    assert (list(result.failed), len(result.written), result.skipped) == ([gif], 1, [])


def test_a_file_can_go_into_a_folder(tmp_path, album, nearest):
    result = upscale_path(nearest, 2, album([0]) / "0.png", tmp_path / "new")
    assert result.written == list((tmp_path / "new").iterdir()) == [tmp_path / "new/0.png"]


@pytest.mark.parametrize(
    ("source", "out", "problem"),
    [
        ("in/clear.png", "in/clear.png", "exists already"),
        ("in/clear.png", "in/deep.png", "exists already"),
        ("in/clear.png", "in", "exists already"),
        ("in/clear.png", "out.jpg", "transparency"),
        ("in/deep.png", "out.webp", "16 bits"),
        ("in/clear.png", "out.doc", "End it in"),
        ("in/clear.png", "in/deep.png/out.png", "cannot be made"),
        ("in", "in/../in", "is the input folder"),
        ("in", "out.png", "not a folder"),
        ("gone", "out", "does not exist"),
    ],
)
def test_a_bad_request_changes_nothing(tmp_path, save, nearest, source, out, problem):
    files = [
        save(tmp_path / "in/clear.png", np.zeros((2, 2, 4), np.uint8)),
        save(tmp_path / "in/deep.png", np.zeros((2, 2), np.uint16)),
    ]
    before = {path: path.read_bytes() for path in files}
    with pytest.raises(DenseNASError, match=problem):
        upscale_path(nearest, 2, tmp_path / source, tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
