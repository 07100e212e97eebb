import copy
import pickle

import pytest
import torch
import transformers

import densenas

from tiny_transformers import SIZES
from toys import parameter_count

pytestmark = pytest.mark.filterwarnings("ignore")

WIDE = SIZES | {"intermediate_size": 128}
MODELS = {
    "DistilBertForSequenceClassification": SIZES
    | {"hidden_dim": 128, "max_position_embeddings": 40},
    "BertModel": WIDE | {"max_position_embeddings": 40},
    "LlamaForCausalLM": WIDE | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "GemmaForCausalLM": WIDE | {"num_key_value_heads": 4, "head_dim": 16},
    "GPT2LMHeadModel": SIZES | {"n_positions": 40},
}


def built(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name])).eval()


def batches():
    return [{"input_ids": ids} for ids in torch.randint(45, (4, 8, 12))]


@pytest.mark.parametrize(
    ("name", "budget", "field"),
    [
        ("DistilBertForSequenceClassification", 0.45, "hidden_size"),
        ("BertModel", 0.75, "intermediate_size"),
        ("LlamaForCausalLM", 0.3, "num_key_value_heads"),
        ("GemmaForCausalLM", 0.4, "num_attention_heads"),
        ("GPT2LMHeadModel", 0.7, "n_inner"),
    ],
)
def test_it_loads_by_its_own_config_and_is_what_was_judged(name, budget, field, tmp_path):
    model, data = built(name), batches()
    before = model.config.to_dict()
    small = densenas.shrink(model, data, budget=f"{budget:.0%}", portable=True)
    small.model.save_pretrained(tmp_path)
    again, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and model.config.to_dict() == before
    assert getattr(again.config, field) != getattr(model.config, field)
    assert parameter_count(again) == small.cost.params
    assert budget - 0.1 < small.cost.params / parameter_count(model) <= budget
    densenas.save(small.model, tmp_path / "small.safetensors")
    by_surgery = densenas.load(tmp_path / "small.safetensors", into=model)
    for ours in (small.model, by_surgery):
        torch.testing.assert_close(ours(**data[0])[0], again(**data[0])[0])


def test_each_layer_keeps_its_own_channels():
    model, data = built("LlamaForCausalLM"), batches()
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data[:, torch.randperm(128)[:64]] = 0
    small = densenas.shrink(model, data, budget="69%", portable=True).model
    assert (small.config.intermediate_size, small.config.num_attention_heads) == (64, 4)
    torch.testing.assert_close(small(**data[0]).logits, model(**data[0]).logits, atol=5e-3, rtol=0)


def test_a_floor_of_quality_finds_the_channels_that_do_nothing(tmp_path):
    model = built("BertModel")
    for layer in model.encoder.layer:
        layer.output.dense.weight.data[:, torch.randperm(128)[:96]] = 0
    small = densenas.shrink(model, batches(), max_drop=0.01, portable=True).model
    small.save_pretrained(tmp_path)
    assert transformers.AutoModel.from_pretrained(tmp_path).config.intermediate_size <= 64


def test_precision_frozen_weights_and_generation_are_kept():
    model = built("LlamaForCausalLM").bfloat16()
    model.model.norm.requires_grad_(False)
    model.generation_config.max_new_tokens = 4
    small = densenas.shrink(model, batches(), budget="60%", cost="macs", portable=True).model
    assert {x.dtype for x in small.parameters()} == {torch.bfloat16}
    assert not small.model.norm.weight.requires_grad and small.lm_head.weight.requires_grad
    prompt = torch.randint(3, 45, (1, 5))
    dynamic, static = (
        small.float().generate(prompt, min_new_tokens=4, cache_implementation=kind)
        for kind in ("dynamic", "static")
    )
    assert dynamic.shape == (1, 9) and dynamic.equal(static)


def test_what_no_config_describes_is_refused_with_the_remedy(tmp_path):
    model, data = built("BertModel"), batches()
    with pytest.raises(
        densenas.DenseNASError, match=r"smallest possible budget.*leave out portable"
    ):
        densenas.shrink(model, data, budget="30%", portable=True)
    with pytest.raises(densenas.DenseNASError, match="needs a model of transformers"):
        densenas.shrink(torch.nn.Linear(4, 4), [torch.rand(8, 4)], budget="50%", portable=True)
    small = densenas.shrink(model, data, budget="60%").model
    with pytest.raises(densenas.DenseNASError, match="not what its own config describes"):
        densenas.shrink(small, data, budget="90%", portable=True)
    for ours in (small, copy.deepcopy(small), pickle.loads(pickle.dumps(small))):
        with pytest.raises(densenas.DenseNASError, match="portable=True"):
            ours.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
    model.save_pretrained(tmp_path)
