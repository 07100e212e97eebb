"""Trained networks from elsewhere: shrunk, saved, and used by the commands."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import densenas as library
from densenas.runs import user_code
from densenas.search_spaces.asdcn import ASDCN

from toys import Tabular, parameter_count

PLAIN = """
from torch import nn
from torch.nn import functional as F

class Net(nn.Module):
    def __init__(self, **options):
        super().__init__()
        width = options.get("width", 16)
        self.body = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 27, 3, padding=1)
        )
    def forward(self, x):
        base = F.interpolate(x, scale_factor=3.0, mode="bicubic")
        return base + F.pixel_shuffle(self.body(x), 3) / 100
    def describe(self):
        return "mine"

class Wide(Net):
    def forward(self, x):
        return super().forward(x) + 2
"""
QUICK = ("--budget", "60%", "--samples", 16)


@pytest.fixture
def plain(densenas):
    Path("plain.py").write_text(PLAIN)
    return user_code.load("plain.py:Net")


def shrunk(model):
    return library.shrink(model, torch.rand(4, 4, 3, 12, 12).unbind(), budget="60%").model.eval()


def test_a_network_with_no_concatenation_goes_through_the_commands(densenas, plain, pictures):
    torch.save(plain(width=24).state_dict(), "w.pth")
    own = ("--space", "plain.py:Net", "--run", "r")
    options = ("--weights", "w.pth", "--set", "space.width=24", "--scale", 3, "--data", pictures)
    derived = densenas("derive", *own, *options, *QUICK, "--json").json["derived"]
    assert derived["dense_params"] == parameter_count(plain(width=24))
    assert 0.5 < derived["params"] / derived["dense_params"] <= 0.6
    assert derived["metrics"]["psnr"] == pytest.approx(derived["dense_metrics"]["psnr"], abs=1)
    assert "dB of PSNR" in densenas("derive", *own).out
    assert (
        densenas("retrain", *own, "--steps", 2, "--json").json["derived"]["name"] == derived["name"]
    )
    network = library.load("r", into=plain(width=24))
    assert (network.describe(), parameter_count(network)) == ("mine", derived["params"])
    assert densenas("info", *own, "--json").json["params"] == derived["params"]
    assert "body.0" in Path(densenas("plot", *own, "--json").json["picture"]).read_text()
    assert 'id="layers"' in Path(densenas("report", *own, "--json").json["report"]).read_text()
    assert densenas("compare", *own).refused("has none")
    protected = densenas("derive", *own, "--protect", "body.*")
    assert protected.status == 2 and "smallest possible budget" in protected.err


def test_a_shipped_model_is_shrunk_and_then_retrained(densenas, pictures):
    before = densenas("info", "--model", "x2-tiny", "--json").json["params"]
    options = ("--data", pictures, "--preset", "smoke", "--task", "distill", "--run", "r", "--json")
    derived = densenas("derive", "--model", "x2-tiny", *QUICK, *options).json["derived"]
    assert derived["params"] <= 0.6 * before == 0.6 * derived["dense_params"]
    retrained = densenas("retrain", "--steps", 2, "--run", "r", "--json").json
    assert retrained["against_teacher"] and retrained["derived"]["name"] == derived["name"]
    assert retrained["retrained"]["metrics_at_start"] == pytest.approx(derived["metrics"], rel=1e-3)
    assert parameter_count(library.load("r")) == derived["params"]
    assert densenas("report", "--run", "r", "--no-crops", "--json").json["left_out"] == []


@pytest.mark.parametrize(("name", "levels"), [("Net", 1), ("Wide", 255)])
def test_a_saved_upscaler_of_ones_own_class_upscales(densenas, plain, pictures, name, levels):
    small = shrunk(user_code.load(f"plain.py:{name}")())
    library.save(small, "small.safetensors")
    command = ("upscale", pictures / "0.png", "--out", "big.png", "--model", "small.safetensors")
    assert densenas(*command).refused("--space file.py:Net")
    assert densenas(*command, "--space", f"plain.py:{name}").status == 0
    x = torch.from_numpy(np.array(Image.open(pictures / "0.png"))).permute(2, 0, 1)[None] / 255
    expected = (small(levels * x) / levels).clamp(0, 1)[0].permute(1, 2, 0).detach() * 255
    np.testing.assert_allclose(np.array(Image.open("big.png")), expected, atol=1.5)
    again = ("derive", *command[-2:], "--space", f"plain.py:{name}", *QUICK, "--run", "r")
    assert densenas(*again, "--data", pictures).status == 0
    assert parameter_count(library.load("r", f"plain.py:{name}")) <= 0.6 * parameter_count(small)


@pytest.mark.parametrize("kind", ["loaded", "built", "derived"])
def test_what_densenas_can_build_opens_alone(densenas, pictures, kind):
    built = ASDCN(scale=3, blocks=1, layers=2, channels=8, tail="subpixel")
    if kind == "derived":
        small = library.derive(built, library.SuperResolution(3), budget="60%", samples=8).model
    else:
        small = shrunk(library.load("x2-tiny") if kind == "loaded" else built)
    library.save(small, "small.safetensors")
    x = torch.rand(1, 3, 9, 7)
    torch.testing.assert_close(library.load("small.safetensors")(x), small(x))
    scores = densenas("evaluate", "--model", "small.safetensors", "--data", pictures, "--json").json
    assert scores["scale"] == (2 if kind == "loaded" else 3)


def test_load_keeps_precision_and_ties_and_leaves_its_model_alone(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4), nn.PReLU(), nn.PReLU())
        model[4].weight = model[3].weight
        return model

    data = torch.randn(4, 32, 4).bfloat16().unbind()
    small, fresh = library.shrink(tied().bfloat16(), data, budget="70%").model, tied()
    library.save(small, tmp_path / "m")
    again = library.load(tmp_path / "m", into=fresh)
    assert again(data[0]).equal(small(data[0])) and again[3].weight is again[4].weight
    assert (fresh[0].weight.shape, fresh[0].weight.dtype) == ((32, 4), torch.float32)
    with pytest.raises(library.DenseNASError, match="into=Net"):
        library.load(tmp_path / "m")
    with pytest.raises(library.DenseNASError):
        library.load(tmp_path / "m", into=Tabular())


def test_int8_is_measured_beside_float(densenas, run):
    made = densenas("export", "--out", "m.onnx", "--int8", "--json").json
    own = json.loads((run / "budget-50pct/retrained/result.json").read_text())["metrics"]["psnr"]
    assert made["float_metrics"]["psnr"] == pytest.approx(own, abs=0.01)
    assert made["metrics"]["psnr"] > own - 0.1
    assert (b"QuantizeLinear" in Path("m.onnx").read_bytes()) == (made["precision"] == "int8")
    assert made["int8"]["bytes"] > 0 and made["bytes"] == Path("m.onnx").stat().st_size
    exact = densenas("export", "--out", "e.onnx", "--int8", "--max-drop", "0", "--json").json
    assert (exact["precision"], exact["max_drop"]) == ("float32", 0)
    assert densenas("export", "--out", "b.onnx", "--data", ".").refused("--int8")


@pytest.mark.parametrize("architecture", ["Compact", "grey", "SPAN", "ESRGAN"])
def test_a_community_upscaler_works_in_every_command(densenas, pictures, architecture):
    spandrel = pytest.importorskip("spandrel")
    from spandrel.architectures import ESRGAN, SPAN, Compact

    model = {
        "Compact": lambda: Compact.Compact(num_feat=16, num_conv=2, upscale=2),
        "grey": lambda: Compact.Compact(
            num_in_ch=1, num_out_ch=1, num_feat=16, num_conv=2, upscale=2
        ),
        "SPAN": lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16, upscale=2),
        "ESRGAN": lambda: ESRGAN.ESRGAN(num_filters=8, num_blocks=1, scale=2),
    }[architecture]()
    torch.save({"params": model.state_dict()}, "theirs.pth")
    theirs, x = spandrel.ModelLoader().load_from_file("theirs.pth"), torch.rand(1, 3, 20, 24)
    expected = torch.cat([theirs(part) for part in x.split(theirs.input_channels, 1)], 1)
    torch.testing.assert_close(library.load("theirs.pth")(x).clamp(0, 1), expected)
    named = ("--model", "theirs.pth")
    assert densenas("upscale", pictures / "0.png", "--out", "big.png", *named).status == 0
    derived = densenas("derive", *named, *QUICK, "--data", pictures, "--run", "r", "--json").json
    Path("theirs.pth").unlink()
    assert densenas("retrain", "--steps", 1, "--run", "r").status == 0
    small = library.load("r")
    assert parameter_count(small) == derived["derived"]["params"] <= 0.6 * parameter_count(model)
    assert densenas("evaluate", "--data", pictures, "--run", "r", "--json").json["scale"] == 2
    assert densenas("export", "--out", "m.onnx", "--run", "r").status == 0
    (output,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), small(x), atol=1e-3, rtol=1e-3)
