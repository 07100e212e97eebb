"""`accelerate` and `shrink`. Libraries that need torchvision are tested in tests/published."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

import densenas as library
from densenas.cli.terminal import TerminalSession
from densenas.deploy.latency import sized
from densenas.runs.session import Session
from densenas.sources.data import sampled_data
from densenas.sources.opening import open_source

from commands import snapshot
from tiny_transformers import sentences, write_classifier

NETWORK = """
import numpy, torch
from torch import nn

def Net():
    layers = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 3))

def preprocess(picture):
    return torch.tensor(numpy.array(picture.convert("L").resize((12, 12))))[None] / 64 - 2

batches = list(torch.randn(4, 8, 1, 12, 12))
"""


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("models") / "bert")


@pytest.fixture
def files(densenas):
    Path("net.py").write_text(NETWORK)
    Path("texts.txt").write_text("\n".join(sentences(48)))


def test_a_transformer_becomes_a_folder_that_loads_without_densenas(densenas, files, bert):
    Path("small").mkdir()
    Path("small/notes.txt").write_text("mine")
    command = "shrink", bert, "--data", "texts.txt", "--budget", "70%", "--out", "small"
    assert densenas(*command).refused("small exists", "--overwrite")
    found = densenas(*command, "--overwrite", "--json").json
    assert 0.6 < found["params"] / found["dense_params"] <= 0.7
    assert Path("small/notes.txt").read_text() == "mine"
    assert not [path for path, content in snapshot(Path("small")).items() if b"densenas" in content]
    pipeline = transformers.pipeline("text-classification", "small")
    assert pipeline.model.num_parameters() == found["params"]
    assert pipeline(sentences(1))[0]["label"] in ("LABEL_0", "LABEL_1")


def test_the_accelerated_file_takes_what_it_says_and_ignores_padding(densenas, files, bert):
    command = "accelerate", bert, "--data", "texts.txt", "--out", "fast.onnx"
    found = densenas(*command, "--time-limit", "0.001s", "--json").json
    assert (
        found["bytes"] == Path("fast.onnx").stat().st_size and "time ran out" in found["notes"][-1]
    )
    session = onnxruntime.InferenceSession("fast.onnx")
    expects = session.get_modelmeta().custom_metadata_map["preprocessing"]
    assert expects == found["preprocessing"] and str(bert.parent) not in expects
    assert all(given.name in expects for given in session.get_inputs())
    texts = sorted(sentences(40), key=len)[::13]
    batch = transformers.AutoTokenizer.from_pretrained(bert)(texts, padding=True)
    batch = {given.name: np.array(batch[given.name]) for given in session.get_inputs()}
    original = transformers.AutoModelForSequenceClassification.from_pretrained(bert)
    expected = original(**{name: torch.tensor(x) for name, x in batch.items()}).logits.detach()
    np.testing.assert_allclose(session.run(None, batch)[0], expected, atol=1e-4)


def test_the_first_text_is_of_the_median_length_and_none_is_lost(files, bert):
    data = sampled_data(Path("texts.txt"), (), 1000, 0, Session())
    batches = list(open_source(str(bert)).batches(data))
    lengths = torch.cat([batch["attention_mask"].sum(1) for batch in batches])
    assert sorted(lengths.tolist()) == sorted(len(text.split()) + 2 for text in sentences(48))
    assert lengths.median() <= batches[0]["input_ids"].shape[1] <= lengths.float().quantile(0.7)


def test_own_code_brings_its_weights_and_its_preprocessing(densenas, files, pictures):
    exec(NETWORK, names := {})
    torch.save((net := names["Net"]()).state_dict(), "net.pt")
    command = "shrink", "net.py:Net", "--weights", "net.pt", "--data", pictures, "--budget", "100%"
    assert "what your preprocess makes" in densenas(*command, "--out", "net.onnx").out
    x = torch.stack([names["preprocess"](Image.open(path)) for path in sorted(pictures.iterdir())])
    (ours,) = onnxruntime.InferenceSession("net.onnx").run(None, {"input": x.numpy()})
    np.testing.assert_allclose(ours, net(x).detach(), atol=1e-5)
    data = sampled_data(pictures, (), 8, 0, Session())
    (batch,) = open_source("net.py:Net").batches(data)
    assert batch.equal(x[[int(path.stem) for path in data.items]])


def test_data_may_be_batches_from_a_file(densenas, files):
    command = "shrink", "net.py:Net", "--data", "net.py:batches", "--out", "small.safetensors"
    found = densenas(*command, "--budget", "50%", "--json").json
    exec(NETWORK, names := {})
    again = library.load("small.safetensors", into=names["Net"]())
    assert sum(x.numel() for x in again.parameters()) == found["params"] <= 419 / 2


def test_a_generator_also_gives_the_example_of_a_file(densenas, files):
    Path("data.py").write_text("import torch\ndef made(): yield from torch.randn(4, 8, 1, 12, 12)")
    densenas("shrink", "net.py:Net", "--data", "data.py:made", "--out", "a.onnx", "--budget", "50%")
    assert onnxruntime.InferenceSession("a.onnx").get_inputs()[0].shape[1] == 1


def test_one_number_is_the_side_of_a_square():
    assert sized(torch.rand(1, 3, 8, 6), "32").shape == (1, 3, 32, 32)
    assert sized(torch.ones(1, 5, dtype=torch.long), "32").shape == (1, 32)


def test_a_shrunk_shipped_model_upscales(densenas, pictures):
    command = "shrink", "x2-tiny", "--data", pictures, "--budget", "80%", "--moves", "width"
    assert (
        "densenas.load('small.safetensors')" in densenas(*command, "--out", "small.safetensors").out
    )
    densenas("upscale", pictures / "0.png", "--model", "small.safetensors", "--out", "big.png")
    ours = np.array(Image.open("big.png"), float)
    assert np.abs(ours - Image.open(pictures / "0.png").resize((144, 144))).mean() < 4


def test_ctrl_c_reaches_the_library_which_keeps_the_best_so_far(densenas, files, monkeypatch):
    def interrupt(_, progress):
        if Path("fast.onnx").exists() and not sent:
            sent.append(progress)
            os.kill(os.getpid(), signal.SIGINT)

    sent = []
    monkeypatch.setattr(TerminalSession, "progress", interrupt)
    result = densenas("accelerate", "net.py:Net", "--data", "net.py:batches", "--out", "fast.onnx")
    assert (result.status, "The input of fast.onnx" in result.out) == (130, True)
    assert onnxruntime.InferenceSession("fast.onnx").get_outputs()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("accelerate x2 --data texts.txt --out a.onnx", "takes a folder of pictures"),
        ("accelerate BERT --data PICTURES --out a.onnx", "takes a file of text"),
        ("accelerate x2 --data nowhere --out a.onnx", "nowhere does not exist"),
        ("accelerate x2 --data . --out a.onnx", "holds no pictures"),
        ("accelerate x2 --data PICTURES --out a.pt", "ends in .onnx"),
        ("accelerate x2 --data PICTURES --out net.py/a.onnx", "can be written"),
        ("accelerate x2 --data PICTURES --out a.onnx --chart net.py", "another --chart"),
        ("accelerate x2 --data PICTURES --out a.onnx --protect nose", "no module 'nose'"),
        ("accelerate x2 --data PICTURES --out a.onnx --time-limit soon", "--time-limit takes"),
        ("accelerate x2 --data PICTURES --out a.onnx --weights net.py", "--weights goes with"),
        ("accelerate missing.pt --data PICTURES --out a.onnx", "no model file"),
        ("accelerate PICTURES --data PICTURES --out a.onnx", "no config.json"),
        ("accelerate net.py:Nett --data PICTURES --out a.onnx", "Did you mean 'Net'"),
        ("shrink x2 --data PICTURES --out a.onnx", "--budget"),
        ("shrink x2 --data PICTURES --out small --budget 50%", "a .safetensors file or a .onnx"),
        ("shrink x2 --data texts.txt --column body --out a.onnx --budget 50%", "no column 'body'"),
    ],
)
def test_mistakes_are_refused_and_nothing_is_written(
    densenas, files, bert, pictures, command, words
):
    paths = {"BERT": bert, "PICTURES": pictures}
    assert densenas(*(paths.get(word, word) for word in command.split())).refused(words)
    assert {path.name for path in Path().iterdir()} <= {"net.py", "texts.txt", "__pycache__"}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", '{"model_type": "mine", "auto_map": {"AutoModel": "own.Model"}}'),
        ("modules.json", '[{"idx": 0, "name": "0", "path": "", "type": "own.Model"}]'),
    ],
)
def test_code_that_a_model_names_is_not_run(densenas, files, file, content):
    Path("model").mkdir()
    Path("model", file).write_text(content)
    Path("model/own.py").write_text("open('ran', 'w').close()")
    result = densenas("accelerate", "model", "--data", "texts.txt", "--out", "a.onnx")
    assert result.refused("runs no code", "file.py:name") and not Path("ran").exists()


def test_a_missing_library_is_named(densenas, files, pictures, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    Path("config.json").write_text('{"architecture": "resnet18"}')
    result = densenas("accelerate", ".", "--data", pictures, "--out", "a.onnx")
    assert result.refused("pip install 'densenas[timm]'")


def test_unfit_data_is_refused_before_torch_is_imported(files):
    command = "-X importtime -m densenas accelerate x2 --data texts.txt --column no --out a.onnx"
    errors = subprocess.run([sys.executable, *command.split()], capture_output=True).stderr
    assert b"no column 'no'" in errors and b" torch\n" not in errors
