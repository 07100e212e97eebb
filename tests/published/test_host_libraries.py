"""The commands' adapters for other libraries, and those libraries' methods on a shrunk model."""

import copy
import json
import os
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import densenas
from densenas.cli.app import execute
from densenas.runs.session import Session
from densenas.sources.data import sampled_data
from densenas.sources.opening import open_source

from commands import write_pictures
from tiny_transformers import sentences, write_classifier
from toys import parameter_count

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _in_a_folder_of_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(Path("images"), 8)
    Path("texts.txt").write_text("\n".join(sentences(48)))


@pytest.fixture
def ultralytics(monkeypatch):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
    library = pytest.importorskip("ultralytics")
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # a download
    return library


def command(line):
    assert execute(line.split()) == 0


def first_batch(source):
    data = sampled_data(Path("images"), (), 8, 0, Session())
    return data.items, next(iter(source.batches(data)))


def test_a_folder_of_timm_is_preprocessed_as_timm_does():
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=10).eval()
    timm.models._hub.save_for_hf(model, "model", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths, batch = first_batch(source := open_source("model"))
    assert batch.equal(torch.stack([transform(Image.open(path)) for path in paths]))
    assert source.outputs == "classes" and source.model(batch).equal(model(batch))


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "mobilenetv3_small_050"])
def test_timm_builds_a_new_head_on_the_narrower_features(name):
    model = pytest.importorskip("timm").create_model(name, num_classes=10).eval()
    x = torch.randn(16, 3, *[160 if "vit" in name else 32] * 2)
    small = densenas.shrink(model, x.split(8), budget="25%", moves="width,heads").model
    features = small.forward_features(x[:2])
    assert model.num_features > small.num_features == features.shape[-1 if "vit" in name else 1]
    small.reset_classifier(3)
    assert small(x[:2]).shape == (2, 3)


def test_a_vit_that_merges_tokens_takes_a_new_head_but_no_other_pooling():
    model = pytest.importorskip("timm").create_model("test_vit", num_classes=10).eval()
    x = torch.randn(8, 3, 160, 160)
    small = densenas.shrink(model, x, budget="80%", cost="macs", moves="tokens").model
    with pytest.raises(densenas.DenseNASError, match="must keep its pooling"):
        small.reset_classifier(3, "avg")
    small.reset_classifier(3)
    assert small(x[:2]).shape == (2, 3)


def test_an_embedder_keeps_its_pooling_and_loads_in_its_library():
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    stages = modules.Transformer(str(write_classifier(Path("bert")))), modules.Pooling(64)
    original = library.SentenceTransformer(modules=[*stages, modules.Normalize()])
    original.save("model", create_model_card=False)
    source, texts = open_source("model"), sentences(60)[48:]
    expected = original.encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(source.model(**source.preprocess(list(zip(texts)))), expected)
    command("shrink model --data texts.txt --budget 80% --out small")
    small = library.SentenceTransformer("small")
    assert parameter_count(small) <= 0.8 * parameter_count(original)
    assert (small.encode(texts, convert_to_tensor=True) * expected).sum(1).mean() > 0.9
    features = {k: x for k, x in original.tokenize(sentences(48)).items() if torch.is_tensor(x)}
    whole = densenas.shrink(original, [(features,)], budget="85%", portable=True).model
    whole.save_pretrained("whole", create_model_card=False)
    assert parameter_count(library.SentenceTransformer("whole")) == parameter_count(whole)


def test_a_checkpoint_of_spandrel_opens_as_an_upscaler():
    compact = pytest.importorskip("spandrel.architectures.Compact")
    model = compact.Compact(num_feat=16, num_conv=2, upscale=2)
    torch.save({"params": model.state_dict()}, "compact.pth")
    command("shrink compact.pth --data images --budget 70% --out small.safetensors")
    small = densenas.load("small.safetensors")
    assert parameter_count(small) <= 0.7 * parameter_count(model)
    assert small(torch.rand(1, 3, 9, 7)).shape == (1, 3, 18, 14)


def lively_yolo(ultralytics, name):
    """With the norms' default statistics, the picture would fade out before the head."""
    yolo = ultralytics.YOLO(f"{name}.yaml")
    for norm in yolo.model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    yolo.model.train()(torch.rand(16, 3, 64, 64))
    yolo.model.eval()
    return yolo


def test_yolo_opens_what_the_command_writes(ultralytics, capfd):
    lively_yolo(ultralytics, "yolov8n").save("model.pt")
    options = "--data images --input-size 96x96 --json --budget"
    command(f"shrink model.pt {options} 100% --out same.onnx")
    theirs, ours = (
        ultralytics.YOLO(file).predict("images/0.png", imgsz=96, conf=0, max_det=5)[0].boxes.data
        for file in ("model.pt", "same.onnx")
    )
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0)
    capfd.readouterr()
    command(f"shrink model.pt {options} 70% --out small.pt")
    params = json.loads(capfd.readouterr().out)["params"]
    assert parameter_count(ultralytics.YOLO("small.pt").model) == params
    assert parameter_count(open_source("small.pt").model) == params


@pytest.mark.parametrize("name", ["yolo11n", "yolov8n-pose"])
def test_a_shrunk_yolo_fuses_predicts_exports_and_trains_at_its_size(ultralytics, name):
    yolo, x = lively_yolo(ultralytics, name), torch.rand(2, 3, 64, 64)
    small = densenas.shrink(yolo.model, list(torch.rand(2, 8, 3, 64, 64)), budget="30%")
    yolo.model = pickle.loads(pickle.dumps(small.model))
    expected = yolo.model(x)[0].detach()
    fused = copy.deepcopy(yolo.model).fuse()
    assert fused.is_fused()
    torch.testing.assert_close(fused(x)[0], expected, atol=0.05, rtol=1e-3)
    assert len(copy.deepcopy(yolo).predict("images/0.png", imgsz=64, conf=0)[0].boxes)
    session = onnxruntime.InferenceSession(yolo.export(format="onnx", imgsz=64, simplify=False))
    (exported,) = session.run(None, {"images": x[:1].numpy()})
    np.testing.assert_allclose(exported, expected[:1], atol=0.05, rtol=1e-3)

    Path("labels").mkdir()
    for number in range(8):
        points = " 0.5 0.5 2" * 17 * ("pose" in name)
        Path(f"labels/{number}.txt").write_text(f"0 0.5 0.5 0.5 0.5{points}")
    data = {"path": str(Path.cwd()), "train": "images", "val": "images", "kpt_shape": [17, 3]}
    Path("data.yaml").write_text(json.dumps(data | {"nc": small.model.yaml["nc"]}))
    options = {"imgsz": 64, "batch": 4, "workers": 0, "plots": False, "project": Path.cwd()}
    yolo.train(data="data.yaml", epochs=1, amp=False, nbs=4, **options)
    assert parameter_count(yolo.model) == small.cost.params
    assert not yolo.model.model[0].conv.weight.equal(small.model.model[0].conv.weight.half())
    assert 0 <= yolo.val(data="data.yaml", **options).box.map <= 1
