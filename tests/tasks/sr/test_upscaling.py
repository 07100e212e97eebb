import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from torch import nn

import densenas
from densenas.errors import DenseNASError
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.enlarging.upscaling import upscale_path
from densenas.tasks.sr.formats.listing import MARKER
from densenas.tasks.sr.formats.reading import read_rgb


def test_a_folder_is_mirrored_under_any_names(tmp_path, photo, save, nearest):
    names = [
        "a.png",
        "a.jpg",
        "a.jpe",
        "a.jfif",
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
    assert {*result.written, out / MARKER} == {path for path in out.rglob("*") if path.is_file()}
    assert (result.failed, calls[-1]) == ({}, (10, 10))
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


def network():
    return nn.Sequential(nn.Conv2d(3, 12, 1), nn.PixelShuffle(2))


@pytest.mark.parametrize("change", ["weights", "layers", "scale", "input", "record"])
def test_stale_outputs_are_refused_before_any_work(tmp_path, album, photo, save, nearest, change):
    folder, out = album([1]), tmp_path / "out"
    model = network() if change == "weights" else Bicubic(2)
    upscale_path(model, 2, folder, out)
    if change == "input":
        save(folder / "1.png", photo(2))
    if change == "record":
        (out / MARKER).unlink()
    others = {"weights": (network(), 2), "layers": (nearest, 2), "scale": (Bicubic(3), 3)}
    request = (*others.get(change, (model, 2)), album([0]), out)
    with pytest.raises(DenseNASError, match=r"another model, scale or input: 1\.png\."):
        upscale_path(*request)
    assert not (out / "0.png").exists()
    (out / "1.png").unlink()
    assert len(upscale_path(*request).written) == 2


def test_a_job_goes_on_after_an_interruption_and_a_move(tmp_path, album):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, folder, out = network(), album(range(3)), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        upscale_path(model, 2, folder, out, progress=interrupt)
    result = upscale_path(model, 2, shutil.copytree(folder, tmp_path / "moved"), out)
    assert (result.skipped, len(result.written)) == ([out / "0.png"], 2)


def test_earlier_outputs_are_read_only_when_asked_for(tmp_path, album, nearest):
    folder = album([0])
    upscale_path(nearest, 2, folder, folder / "big")
    result = upscale_path(nearest, 2, folder, folder / "big2")
    assert result.written == [folder / "big2/0.png"]
    assert result.notes == ["Passed over, as the output of upscale: big."]
    assert upscale_path(nearest, 2, folder / "big", tmp_path / "huge").written


def test_pictures_in_other_formats_are_named(tmp_path, photo, save, nearest):
    folder = save(tmp_path / "in/a.TGA", photo(0)).parent
    with pytest.raises(DenseNASError, match=r"no images.*a\.TGA"):
        upscale_path(nearest, 2, folder, tmp_path / "out")
    save(folder / "b.dib", photo(0), format="BMP")
    result = upscale_path(nearest, 2, folder, tmp_path / "out")
    assert len(result.written) == 1 and "a.TGA" in result.notes[0]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names.")
def test_a_name_that_is_not_utf8_is_recorded(tmp_path, photo, save, nearest):
    folder = save(tmp_path / "in" / os.fsdecode(b"caf\xe9.png"), photo(0)).parent
    assert upscale_path(nearest, 2, folder, tmp_path / "out").written
    assert upscale_path(nearest, 2, folder, tmp_path / "out").skipped


def test_a_damaged_file_is_named_and_the_rest_done(tmp_path, album, nearest):
    folder = album(range(3))
    (folder / "1.png").write_text("not a picture")
    result = upscale_path(nearest, 2, folder, tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").glob("*.png")) == ["0.png", "2.png"]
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


def test_each_file_may_have_its_own_model(tmp_path, album, photo, nearest):
    folder, out, black = (
        album(range(2)),
        tmp_path / "out",
        nn.Sequential(nearest, nn.Threshold(2, 0)),
    )
    models = {"0.png": nearest, "1.png": black}
    upscale_path(lambda path: models[path.name], 2, folder, out)
    assert np.array_equal(read_rgb(out / "0.png")[::2, ::2], photo(0))
    assert not read_rgb(out / "1.png").any()
    with pytest.raises(DenseNASError, match=r"another model, scale or input: 1\.png\."):
        upscale_path(nearest, 2, folder, out)


def meanwhile(action):
    """A progress callback that acts once, while its job is still at work."""
    pending = [action]
    return lambda *_: pending and pending.pop()()


def test_a_second_job_may_share_the_folder_but_no_output(tmp_path, album, nearest):
    out = tmp_path / "out"

    def other_jobs():
        with pytest.raises(DenseNASError, match=r"Another upscale .* may make 3\.png"):
            upscale_path(Bicubic(2), 2, album([3], "same name"), out)
        assert upscale_path(Bicubic(2), 2, album([9], "other name"), out).written

    folder = album(range(4))
    assert len(upscale_path(nearest, 2, folder, out, progress=meanwhile(other_jobs)).written) == 4
    assert len(upscale_path(nearest, 2, folder, out).skipped) == 4
    assert upscale_path(Bicubic(2), 2, tmp_path / "other name", out).skipped


def test_a_file_that_appears_meanwhile_is_neither_replaced_nor_adopted(tmp_path, album, nearest):
    folder, theirs = album(range(2)), tmp_path / "out/1.png"
    intrude = meanwhile(lambda: theirs.write_text("theirs"))
    result = upscale_path(nearest, 2, folder, theirs.parent, progress=intrude)
    assert "exists already" in result.failed[folder / "1.png"]
    assert theirs.read_text() == "theirs"
    with pytest.raises(DenseNASError, match="another model"):
        upscale_path(nearest, 2, folder, theirs.parent)


KILLED = """
import os, signal, sys, torch
from densenas.tasks.sr.enlarging.upscaling import upscale_path
os.fsync = lambda _, calls=[]: calls.append(1) if len(calls) < 2 else signal.raise_signal(9)
upscale_path(torch.nn.Upsample(scale_factor=2), 2, *sys.argv[1:])
"""


def test_what_a_kill_leaves_is_gone_after_the_next_job(tmp_path, album, nearest):
    folder, out = album(range(3)), tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", KILLED, folder, out]).returncode == -signal.SIGKILL
    assert list(out.glob(".partial-*.png"))
    result = upscale_path(nearest, 2, folder, out)
    assert (len(result.skipped), len(result.written)) == (1, 2)
    assert {path.name for path in out.iterdir()} == {"0.png", "1.png", "2.png", MARKER}


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp", ".bmp"])
def test_a_picture_of_several_bands_is_written_whole(tmp_path, save, nearest, suffix):
    pixels = np.random.default_rng(0).integers(0, 4, (1300, 120, 3), np.uint8)
    source, out = save(tmp_path / "in.png", pixels), tmp_path / f"out{suffix}"
    upscale_path(nearest, 2, source, out)
    with Image.open(out) as image:
        assert np.array_equal(image, pixels.repeat(2, 0).repeat(2, 1))


def test_an_interrupted_picture_leaves_nothing(tmp_path, photo, save, nearest, capfd):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    source = save(tmp_path / "in.png", photo(0, 1300, 120))
    with pytest.raises(KeyboardInterrupt):
        upscale_path(nearest, 2, source, tmp_path / "out.png", progress=interrupt)
    assert list(tmp_path.iterdir()) == [source]
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(sys.platform != "linux", reason="It writes to /dev/full.")
def test_a_full_disk_is_named(tmp_path, photo, save, nearest, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
    source = save(tmp_path / "in.png", photo(0, 2000, 200))
    with pytest.raises(DenseNASError, match=r"out\.png cannot be written"):
        upscale_path(nearest, 2, source, tmp_path / "out.png")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_grey_saved_as_colour_gives_what_a_grey_file_gives(tmp_path, photo, mode):
    dithered, model = Image.fromarray(photo(0, 24, 24)).convert("1"), densenas.load("x2")
    for kind in ("L", mode):
        dithered.convert(kind).save(tmp_path / f"{kind}.png")
        upscale_path(model, 2, tmp_path / f"{kind}.png", tmp_path / "out")
    grey, colour = (Image.open(tmp_path / "out" / f"{kind}.png") for kind in ("L", mode))
    assert np.array_equal(grey.convert("RGB"), colour.convert("RGB"))
