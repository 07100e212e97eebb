"""Other people's architectures, with random weights: they shrink, stay themselves, and reload.

Those that need torchvision are skipped unless it is installed: `make test-published` does that.
"""

import copy
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

import densenas
from densenas.graph.nested import floating_tensors
from densenas.graph.running import call
from densenas.graph.tape import results_of

from toys import parameter_count

pytestmark = pytest.mark.filterwarnings("ignore")


def images(channels, *sides):
    return lambda batch, more: (
        torch.randn(batch, channels, *[n + more * step for n, step in sides]),
    )


def tokens(batch, more):
    ids = torch.randint(100, (batch, 12 + 5 * more))
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def noisy_images(batch, more):
    return torch.randn(batch, 3, 8 + 4 * more, 8), torch.randint(1000, (batch,))


TEXT = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
NETWORKS = {
    "monai-unet": (
        "monai.networks.nets",
        lambda lib: lib.UNet(3, 1, 2, channels=(8, 16, 32), strides=(2, 2), num_res_units=2),
        images(1, (8, 4), (8, 0), (8, 8)),
    ),
    "monai-segresnet": (
        "monai.networks.nets",
        lambda lib: lib.SegResNet(2, init_filters=8, blocks_down=(1, 2, 2), blocks_up=(1, 1)),
        images(1, (16, 8), (16, 0)),
    ),
    "diffusers-unet": (
        "diffusers",
        lambda lib: lib.UNet2DModel(
            block_out_channels=(16, 32),
            layers_per_block=1,
            norm_num_groups=8,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        ),
        noisy_images,
    ),
    "bert": (
        "transformers",
        lambda lib: lib.BertModel(lib.BertConfig(**TEXT, intermediate_size=128)),
        tokens,
    ),
    "llama": (
        "transformers",
        lambda lib: lib.LlamaForCausalLM(
            lib.LlamaConfig(**TEXT, intermediate_size=128, num_key_value_heads=2)
        ),
        tokens,
    ),
    "gpt2": (
        "transformers",
        lambda lib: lib.GPT2LMHeadModel(lib.GPT2Config(**TEXT, n_positions=32)),
        tokens,
    ),
    "yolov8n": (
        "ultralytics",
        lambda lib: lib.YOLO("yolov8n.yaml").model,
        images(3, (64, 32), (64, 0)),
    ),
    "smp-unet": (
        "segmentation_models_pytorch",
        lambda lib: lib.Unet("resnet18", encoder_weights=None),
        images(3, (64, 32), (64, 0)),
    ),
    "shufflenet-v2": (
        "torchvision.models",
        lambda lib: lib.shufflenet_v2_x0_5(num_classes=10),
        images(3, (64, 16), (64, 0)),
    ),
    "timm-vit": (
        "timm",
        lambda lib: lib.create_model(
            "vit_tiny_patch16_224", depth=3, img_size=32, dynamic_img_size=True
        ),
        images(3, (32, 16), (32, 0)),
    ),
    "span": (
        "spandrel.architectures.SPAN",
        lambda lib: lib.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16),
        images(3, (12, 3), (12, 0)),
    ),
}


def shrunk(name, **options):
    library, build, inputs = NETWORKS[name]
    model = build(pytest.importorskip(library)).eval()
    return model, densenas.shrink(
        model, [inputs(4, 0) for _ in range(4)], **{"budget": "70%"} | options
    )


def outputs(model, inputs):
    with torch.no_grad():
        return floating_tensors(results_of(call(model.eval(), inputs)))


@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "span"])
def test_it_shrinks_keeps_its_class_runs_at_another_size_and_reloads(name, tmp_path):
    library, build, inputs = NETWORKS[name]
    model, found = shrunk(name)
    assert 0.6 <= parameter_count(found.model) / parameter_count(model) <= 0.7
    assert type(found.model) is type(model)
    assert not [why for why in found.pinned.values() if why.startswith("with ")]
    other = inputs(3, 1)
    ours = outputs(copy.deepcopy(found.model), other)
    assert [x.shape for x in ours.values()] == [x.shape for x in outputs(model, other).values()]
    densenas.save(found.model, tmp_path / "small.safetensors")
    again = densenas.load(tmp_path / "small.safetensors", into=build(import_module(library)))
    torch.testing.assert_close(outputs(again, other), ours)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("torchvision", 1),
        ("deit_tiny_distilled_patch16_224", 2),
        ("vit_base_patch16_siglip_224", 0),
        ("vit_relpos_small_patch16_224", None),
        ("eva02_tiny_patch14_224", None),
    ],
)
def test_tokens_merge_in_the_vits_whose_positions_are_only_added(name, prefix):
    if name == "torchvision":
        model = pytest.importorskip(name).models.VisionTransformer(96, 16, 3, 2, 32, 64)
        torch.nn.init.normal_(model.heads.head.weight)
    else:
        model = pytest.importorskip("timm").create_model(name, img_size=96, depth=3, embed_dim=48)
    x, rule = torch.randn(12, 3, 96, 96), {"budget": "90%", "cost": "macs", "moves": "tokens"}
    with pytest.raises(densenas.DenseNASError, match="No net") if prefix is None else nullcontext():
        changes = densenas.shrink(model.eval(), x, **rule).genotype.changes.values()
        assert {change.prefix for change in changes if change.merged} == {prefix}


def test_a_language_model_still_generates():
    model = shrunk("llama", budget="90%", moves="heads")[1].model
    assert min(layer.self_attn.k_proj.out_features for layer in model.model.layers) == 16
    prompt = torch.randint(3, 100, (1, 5))
    cached, plain = (
        model.generate(prompt, max_new_tokens=4, do_sample=False, use_cache=on)
        for on in (True, False)
    )
    assert cached.equal(plain)


def test_yolo_still_predicts():
    small = shrunk("yolov8n")[1].model
    yolo, x = import_module("ultralytics").YOLO("yolov8n.yaml"), torch.rand(1, 3, 64, 96)
    before = outputs(small, (x,))
    yolo.model = small
    (result,) = yolo.predict(np.zeros((64, 96, 3), np.uint8), imgsz=96, conf=0, verbose=False)
    assert len(result.boxes) > 0
    fused = yolo.predictor.model.model
    torch.testing.assert_close(outputs(fused, (x,)), before, atol=1e-3, rtol=1e-3)


def test_span_is_folded_and_then_narrowed():
    found = shrunk("span", budget="10%")[1]
    assert 0.09 < found.cost.params / found.dense_cost.params <= 0.1
    assert found.genotype.base.changes["block_1.c1_r"].folded == "eval_conv"


def test_the_readme_runs_as_printed(tmp_path, monkeypatch):
    """It downloads trained weights."""
    timm = pytest.importorskip("timm")
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        Image.fromarray(getattr(data, name)()).save(f"photos/{name}.jpg")
    exec(readme.split("```python")[1].split("```")[0], names := {})
    again = densenas.load("small.safetensors", into=timm.create_model("resnet18"))
    assert parameter_count(again) == names["small"].cost.params < names["small"].dense_cost.params
