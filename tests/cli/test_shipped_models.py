"""The models inside the package, their cards, and the commands that take their names."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import skimage
import torch
import yaml
from PIL import Image

import densenas as library
from densenas import models
from densenas.models.cards import cards
from densenas.runs.configuration.config import Config
from densenas.runs.configuration.overrides import from_file

from toys import parameter_count

LIMITS = {"x2": (2, 182_000), "x3": (3, 200_000), "x4": (4, 200_000), "x2-tiny": (2, 40_000)}
LIMITS |= {f"x{scale}-photo": (scale, 200_000) for scale in (2, 3, 4)}
each_model = pytest.mark.parametrize("card", cards(), ids=lambda card: card.name)


@pytest.fixture
def upscale(densenas, pictures):
    """Returns how much larger the picture became, and what was said."""

    def call(*options):
        Path("big.png").unlink(missing_ok=True)
        result = densenas("upscale", "small.png", "--out", "big.png", *options)
        assert result.status == 0, result.err
        with Image.open("big.png") as big:
            return big.width // 12, result.err

    Image.new("RGB", (12, 12), "teal").save("small.png")
    return call


@each_model
def test_a_card_agrees_with_its_file_and_config(densenas, card):
    scale, most = LIMITS[card.name]
    size = densenas("info", "--model", card.name, "--json").json
    assert (card.params, card.multi_adds) == (size["params"], size["multi_adds"])
    assert card.params <= most and list(card.psnr) == ["Set5", "Set14", "GB82"]
    config = Config.resolve(from_file(models.config_of(card.name)))
    assert card.scale == config.scale == scale


@each_model
def test_a_model_beats_bicubic_on_a_photograph(card, tmp_path):
    side, network = 192, library.load(card.name)
    photograph = Image.fromarray(skimage.data.chelsea()[60 : 60 + side, 120 : 120 + side])
    small = photograph.resize((side // card.scale,) * 2, Image.Resampling.BICUBIC)
    if card.name.endswith(models.PHOTO):
        small.save(tmp_path / "small.jpg", quality=50)
        small = Image.open(tmp_path / "small.jpg")
    with torch.no_grad():
        output = network(torch.from_numpy(np.array(small)).permute(2, 0, 1)[None] / 255)
    ours = output[0].permute(1, 2, 0).clamp(0, 1).mul(255).round().byte().numpy()
    bicubic = np.array(small.resize((side, side), Image.Resampling.BICUBIC))
    psnr = skimage.metrics.peak_signal_noise_ratio
    assert psnr(np.array(photograph), ours) > psnr(np.array(photograph), bicubic) + 0.1
    assert parameter_count(network) == card.params


@each_model
@pytest.mark.parametrize(("size", "dark", "light"), [(1, 0, 255), (1, 70, 200), (2, 0, 255)])
def test_grey_checks_in_a_colour_picture_stay_grey(card, size, dark, light):
    picture = skimage.data.chelsea()[100:140, 150:214].copy()
    checks = (np.indices((40, 40)) // size).sum(0) % 2
    picture[:, 24:] = np.where(checks, light, dark)[..., None]
    with torch.no_grad():
        output = library.load(card.name)(torch.from_numpy(picture).permute(2, 0, 1)[None] / 255)
    inside = 255 * output[0, :, :, 28 * card.scale :].clamp(0, 1)
    assert (inside.amax(0) - inside.amin(0)).max() <= 16


@each_model
@pytest.mark.skipif("DENSENAS_DATA" not in os.environ, reason="needs Set5")
def test_a_card_has_the_true_score(densenas, card):
    set5 = Path(os.environ["DENSENAS_DATA"], "test", "Set5")
    scores = densenas("evaluate", "--model", card.name, "--data", set5, "--json").json
    assert scores["psnr"] == pytest.approx(card.psnr["Set5"], abs=0.01)
    assert scores["seen"] == []


@each_model
def test_a_model_fine_tunes(densenas, card, pictures, monkeypatch):
    monkeypatch.setattr("densenas.runs.stages.derivation.plot", lambda *_: None)
    options = ("--preset", "smoke", "--steps", 2, "--data", pictures, "--json")
    summary = densenas("retrain", "--model", card.name, *options).json
    assert (summary["retrained"]["steps"], summary["derived"]["params"]) == (2, card.params)
    config = yaml.safe_load(Path(summary["run"], "config.yaml").read_text())
    data = config["data"]
    assert config["loss"]["fourier"] == 3 and data["dithered"] > 0
    assert data.get("jpeg") == ([35, 100] if card.name.endswith(models.PHOTO) else None)


def test_a_model_for_photographs_hands_its_jpeg_patches_on(densenas, pictures, monkeypatch):
    monkeypatch.setattr("densenas.runs.stages.derivation.plot", lambda *_: None)

    def jpeg_after(model, run):
        options = ("--preset", "smoke", "--steps", 0, "--data", pictures, "--run", run)
        assert densenas("retrain", "--model", model, *options).status == 0
        return yaml.safe_load(Path(run, "config.yaml").read_text())["data"]["jpeg"]

    shutil.copy(models.file_of("x2-photo"), "copy.safetensors")
    assert jpeg_after("copy.safetensors", "first") == [35, 100]
    library.save(library.load("first"), "alone.safetensors")
    shutil.rmtree("first")
    assert jpeg_after("alone.safetensors", "second") == [35, 100]


def test_they_are_small_and_go_into_the_wheel():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    setuptools = project["tool"]["setuptools"]
    patterns = [*setuptools["package-data"]["*"], *setuptools["package-data"]["densenas.models"]]
    files = [path for path in models.FOLDER.iterdir() if path.is_file() and path.suffix != ".py"]
    assert "densenas.models" in setuptools["packages"]
    assert [path for path in files if not any(map(path.match, patterns))] == []
    assert sum(path.stat().st_size for path in files) <= 6_000_000
    assert {path.stem for path in files} == {*LIMITS, "x2-start", "cards"}


def test_they_are_listed_without_torch(densenas):
    command = [sys.executable, "-X", "importtime", "-m", "densenas", "models"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True)
    assert " yaml\n" in listing.stderr and " torch\n" not in listing.stderr
    listed = densenas("models", "--json").json
    assert list(listed) == list(LIMITS)
    assert all(f"{card['params']:,}" in listing.stdout for card in listed.values())


def test_upscale_needs_no_run(densenas, upscale):
    assert upscale() == (2, "Using the shipped model x2.\n")
    assert upscale("--scale", 3) == (3, "Using the shipped model x3.\n")
    assert densenas("upscale", "small.png", "--out", "b.png", "--scale", 5).refused("×5", "bicubic")
    assert not Path("runs").exists()


@pytest.mark.parametrize(("scale", "quality"), [(2, 95), (2, 75), (2, 50), (3, 85), (4, 85)])
def test_upscale_beats_lanczos_on_a_jpeg(densenas, scale, quality):
    face = skimage.data.astronaut()[30:222, 130:322]
    small = Image.fromarray(face).resize((192 // scale,) * 2, Image.Resampling.BICUBIC)
    small.save("photo.jpg", quality=quality)
    assert densenas("upscale", "photo.jpg", "--out", "big.png", "--scale", scale).status == 0
    lanczos = Image.open("photo.jpg").resize((192, 192), Image.Resampling.LANCZOS)
    ours, theirs = (
        skimage.metrics.peak_signal_noise_ratio(face, np.array(made))
        for made in (Image.open("big.png"), lanczos)
    )
    assert ours > theirs + 0.5


def test_each_file_of_a_folder_gets_its_own_model(densenas):
    Path("in").mkdir()
    for name in ("a.jpg", "b.png", "c.jpg"):
        Image.fromarray(skimage.data.chelsea()[100:124, 150:174]).save(Path("in", name))
    done = densenas("upscale", "in", "--out", "auto", "--json")
    assert done.err.count("model x2-photo,") == done.err.count("model x2.") == 1
    assert done.json["models"] == {"in/a.jpg": "x2-photo", "in/b.png": "x2", "in/c.jpg": "x2-photo"}
    for model, suited in {"x2": {"b.png"}, "x2-photo": {"a.jpg", "c.jpg"}}.items():
        densenas("upscale", "in", "--out", f"by-{model}", "--model", model)
        made = Path(f"by-{model}").glob("[a-c].*")
        assert suited == {
            p.name for p in made if p.read_bytes() == Path("auto", p.name).read_bytes()
        }


def test_a_run_does_not_take_over_upscale(densenas, upscale, run):
    def picture(*options):
        return upscale(*options)[1], Path("big.png").read_bytes()

    said, bare = picture()
    assert "shipped model x2" in said and "--run runs/first" in said
    assert bare == picture("--model", "x2")[1] != picture("--run", run)[1]
    named = densenas("upscale", "small.png", "--out", "b.png", "--run", run, "--scale", 4)
    assert named.refused("×2, not ×4", "x4")
    (run / "run.json").write_text('{"densenas"')
    assert picture()[1] == bare


def test_only_a_model_of_ones_own_hides_a_shipped_name(densenas, upscale, run):
    Path("x3").mkdir()
    assert upscale("--model", "x3") == (3, "")
    shutil.copy(run / "budget-50pct" / "retrained.safetensors", "x4")
    scale, said = upscale("--model", "x4")
    assert scale == 2 and "your own ./x4" in said
    Path("x3").rmdir()
    shutil.move(run, "x3")
    assert upscale("--model", "x3")[0] == 2
    assert upscale("--scale", 3)[0] == 3


def test_plot_writes_here_and_not_into_the_package(densenas):
    assert densenas("plot", "--model", "x2-tiny", "--block", 1, "--json").json == {
        "picture": "x2-tiny-1.svg"
    }
    assert "<svg" in Path("x2-tiny-1.svg").read_text()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("info --model x2tiny", ["Did you mean 'x2-tiny'"]),
        ("export --out m.onnx --model X4", ["Did you mean 'x4'"]),
        ("evaluate --data . --model bicubc", ["Did you mean 'bicubic'"]),
        ("retrain --model x8", ["x2, x3, x4, x2-tiny"]),
        ("evaluate --data .", ["no run", "x2"]),
    ],
)
def test_a_wrong_name_gets_a_hint(densenas, command, words):
    assert densenas(*command.split()).refused(*words)


def test_evaluate_scores_under_a_degradation_as_on_such_files(densenas):
    large = Image.fromarray(skimage.data.chelsea()[:96, :128])
    for folder in ("pair/HR", "pair/LR", "alone"):
        Path(folder).mkdir(parents=True)
    large.save("pair/HR/a.png")
    large.save("alone/a.png")
    large.resize((64, 48), Image.Resampling.LANCZOS).save("pair/LR/a.jpg", quality=40)
    command = ("evaluate", "--model", "bicubic", "--json", "--data")
    named = densenas(*command, "alone", "--degradation", "lanczos+jpeg-40").json
    assert named["psnr"] == pytest.approx(densenas(*command, "pair").json["psnr"], abs=0.01)
    assert named["psnr"] < densenas(*command, "alone").json["psnr"] - 1
    assert named["degradation"] == "lanczos+jpeg-40"
    assert densenas(*command, "alone", "--degradation", "jpg").refused("jpeg-75")
