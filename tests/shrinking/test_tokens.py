"""Merging tokens: what it computes, where it is refused, and that the result lives on."""

import pickle

import onnx
import onnxruntime
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import densenas
from densenas.graph.network import Network
from densenas.graph.token_merging import Merging, merged

pytestmark = pytest.mark.filterwarnings("ignore:.*RUINED")


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.norm = style, nn.LayerNorm(16)
        self.qkv, self.proj = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x, causal):
        qkv = self.qkv(self.norm(x)).reshape(x.shape[0], x.shape[1], 3, -1, 8)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        if self.style == "fused":
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        else:
            at, scores = torch.arange(x.shape[1]), q @ k.transpose(2, 3)
            scores = scores - (at - at[:, None]).abs() if self.style == "relative" else scores
            y = scores.softmax(-1) @ v
        x = x + self.proj(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


POOLS = {
    "class": lambda x: x[:, 0],
    "two": lambda x: x[:, 0] + x[:, 1],
    "mean": lambda x: x.mean(1),
    "mean of the rest": lambda x: x[:, 1:].mean(dim=1),
    "sum": lambda x: x.sum(1),
    "last": lambda x: x[:, -1],
    "each": lambda x: x,
}


class Encoder(nn.Module):
    def __init__(self, pool="class", style="fused", causal=False):
        super().__init__()
        self.pool, self.causal, self.embed = pool, causal, nn.Linear(4, 16)
        self.blocks, self.head = nn.ModuleList(Block(style) for _ in range(3)), nn.Linear(16, 5)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x, self.causal)
        return self.head(POOLS[self.pool](x))


def repetitive(count):
    """A first token, and then 40 that take only three values."""
    rest = torch.randn(count, 3, 4)[:, torch.randint(3, (40,))]
    return torch.cat([torch.randn(count, 1, 4), rest], 1)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(2, 30), st.integers(1, 50), st.integers(0, 99))
def test_merging_matches_a_plain_loop(length, percent, seed):
    torch.manual_seed(seed)
    x, keys, sizes = torch.randn(2, length, 3), torch.randn(2, length, 4), torch.rand(2, length, 1)
    for sample, (ours, grown) in enumerate(zip(*merged(x, sizes, keys, percent), strict=True)):
        key, size, odds = keys[sample], sizes[sample], range(1, length, 2)
        pairs = [
            max((float(torch.cosine_similarity(key[a], key[b], 0)), a, b) for b in odds)
            for a in range(0, length, 2)
        ]
        groups = {at: [at] for at in range(length)}
        for _, even, odd in sorted(pairs, reverse=True)[: length * percent // 100]:
            groups[odd] += groups.pop(even)
        totals = torch.stack([size[group].sum(0) for group in groups.values()])
        sums = torch.stack([(x[sample] * size)[group].sum(0) for group in groups.values()])
        expected, found = torch.cat([totals, sums / totals], 1), torch.cat([grown, ours], 1)
        torch.testing.assert_close(found[grown[:, 0].argsort()], expected[totals[:, 0].argsort()])


@pytest.mark.parametrize("style", ["fused", "written out"])
@pytest.mark.parametrize(
    ("pool", "prefix"), [("class", 1), ("two", 2), ("mean", 0), ("mean of the rest", 1)]
)
def test_merging_equal_tokens_changes_nothing(pool, prefix, style):
    model, x = Encoder(pool, style).eval(), repetitive(3)
    encoder = Network(model, torch.randn(2, 41, 4)).encoder
    assert (encoder.prefix, encoder.ends_in_prefix) == (prefix, "mean" not in pool)
    with Merging(model, {"blocks.0.proj": 40, "blocks.1.proj": 20}, prefix) as run:
        output = model(x)
    assert run.sizes.shape[1] <= 22
    torch.testing.assert_close(output, model(x))


@pytest.mark.parametrize(
    "options",
    [{"pool": "each"}, {"pool": "last"}, {"pool": "sum"}, {"style": "relative"}, {"causal": True}],
    ids=str,
)
def test_tokens_stay_where_their_places_or_number_matter(options):
    with pytest.raises(densenas.DenseNASError, match="No network meets"):
        densenas.shrink(
            Encoder(**options), repetitive(8), budget="90%", cost="macs", moves="tokens"
        )


def test_text_keeps_its_tokens_though_no_sample_was_padded():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 9}
    bert = transformers.BertForSequenceClassification(
        transformers.BertConfig(**sizes, num_hidden_layers=2)
    )
    assert Network(bert.eval(), {"input_ids": torch.randint(1, 9, (2, 30))}).encoder is None


@pytest.fixture(scope="module")
def shrunk():
    torch.manual_seed(0)
    model = Encoder().eval()
    return model, densenas.shrink(model, repetitive(64), budget="55%", cost="macs")


def test_tokens_win_the_budget_where_they_lose_nothing(shrunk):
    (model, found), x = shrunk, repetitive(4)
    assert type(found.model) is Encoder
    assert 0.45 < found.cost.multi_adds / found.dense_cost.multi_adds <= 0.55
    assert {move for layer in found.layers for move in layer.moves} == {"tokens"}
    torch.testing.assert_close(found.model(x), model(x), atol=1e-4, rtol=0)


def test_tokens_go_together_with_the_other_moves_and_never_for_parameters():
    model, x = Encoder("mean").eval(), torch.randn(64, 41, 4)
    found = densenas.shrink(model, x, budget="30%", cost="macs", moves="width,tokens", steps=2)
    assert 0.25 < found.cost.multi_adds / found.dense_cost.multi_adds <= 0.3
    assert {move for layer in found.layers for move in layer.moves} > {"tokens"}
    assert not any("tokens" in one.moves for one in densenas.shrink(model, x, budget="50%").layers)


def test_the_result_saves_pickles_and_exports_with_a_free_batch(shrunk, tmp_path):
    (model, found), x = shrunk, torch.randn(3, 41, 4)
    expected = found.model(x).detach()
    assert not expected.allclose(model(x), atol=1e-3)
    densenas.save(found.model, tmp_path / "small.safetensors")
    assert densenas.load(tmp_path / "small.safetensors", into=Encoder()).eval()(x).equal(expected)
    assert pickle.loads(pickle.dumps(found.model))(x).equal(expected)
    assert torch.compile(found.model, backend="eager")(x).equal(expected)
    densenas.export(found.model, x[:1], file := tmp_path / "small.onnx", free_batch=True)
    (output,) = onnxruntime.InferenceSession(file).run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), expected)
    assert not any("Scatter" in node.op_type for node in onnx.load(file).graph.node)


def test_a_mask_or_a_second_shrink_is_refused(shrunk):
    small = pickle.loads(pickle.dumps(shrunk[1].model))
    with pytest.raises(densenas.DenseNASError, match="Shrink its original"):
        densenas.shrink(small, repetitive(8), budget="50%")
    small.causal = True
    with pytest.raises(densenas.DenseNASError, match="takes no mask"):
        small(repetitive(1))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_vit_of_transformers_merges_only_under_a_classifier(attention):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "image_size": 12}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=3, patch_size=2, attn_implementation=attention
    )
    model, x = transformers.ViTForImageClassification(config).eval(), torch.randn(24, 3, 12, 12)
    found = densenas.shrink(model, x, budget="70%", cost="macs", moves="tokens")
    assert found.cost.multi_adds <= 0.7 * found.dense_cost.multi_adds
    assert found.model(pixel_values=x[:3]).logits.shape == (3, 2)
    assert Network(model.vit, x[:2]).encoder is None
