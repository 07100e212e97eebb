"""PyTorch's own attention, GPT-2's layers, and blocks that are dropped whole."""

import pickle

import onnxruntime
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import densenas
from densenas.graph.tape import record
from densenas.space.unpacked_attention import UnpackedAttention

pytestmark = pytest.mark.filterwarnings("ignore")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.fixed_dictionaries(
        {"bias": st.booleans(), "batch_first": st.booleans(), "kdim": st.sampled_from([8, 3])}
    ),
    st.fixed_dictionaries({"need_weights": st.booleans(), "average_attn_weights": st.booleans()}),
    st.sampled_from([(), (3,)]),
    st.sampled_from([None, "shared", "by head"]),
    st.booleans(),
    st.booleans(),
)
def test_unpacked_attention_gives_what_torch_does(build, options, batch, mask, padded, floating):
    def masking(*shape):
        hidden = (torch.rand(shape) < 0.4).index_fill(-1, torch.tensor(0), False)
        return torch.randn(shape) if floating else hidden

    def sequence(length, width):
        return torch.randn(*((*batch, length) if packed.batch_first else (length, *batch)), width)

    packed = nn.MultiheadAttention(8, 2, dropout=0.5, **build).eval()
    for parameter in packed.parameters():
        nn.init.normal_(parameter, std=0.5)
    inputs = sequence(4, 8), sequence(5, build["kdim"]), sequence(5, 8)
    heads = [2 * sum(batch) or 2] * (mask == "by head")
    options = options | {
        "attn_mask": mask and masking(*heads, 4, 5),
        "key_padding_mask": masking(*batch, 5) if padded else None,
    }
    expected = packed(*inputs, **options)
    torch.testing.assert_close(UnpackedAttention(packed)(*inputs, **options), expected)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    for weight in (x for x in model.parameters() if x.ndim == 2):
        nn.init.xavier_uniform_(weight)
    return model


def test_an_encoder_of_torch_reaches_40_percent_and_lives_on(tmp_path):
    x, padding = torch.randn(3, 7, 32), torch.arange(7) > torch.tensor([[6], [4], [2]])
    found = densenas.shrink(encoder(), torch.randn(32, 6, 32), budget="40%", moves="width,heads")
    small = found.model
    assert type(small) is nn.TransformerEncoder
    assert 0.3 < found.cost.params / found.dense_cost.params <= 0.4
    assert min(layer.self_attn.num_heads for layer in small.layers) < 4
    with torch.no_grad():  # which would take the fused path
        alone = small(x[2:, :3])
        torch.testing.assert_close(small(x, src_key_padding_mask=padding)[2:, :3], alone)
    densenas.save(small, tmp_path / "small.safetensors")
    assert densenas.load(tmp_path / "small.safetensors", into=encoder()).eval()(x).equal(small(x))
    densenas.export(small, x[:1, :5], file := tmp_path / "small.onnx", free_batch=True)
    (output,) = onnxruntime.InferenceSession(file).run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), small(x).detach())


@pytest.mark.parametrize("padded_at", ["ends", "starts"])
@torch.no_grad()
def test_an_encoder_treats_padded_positions_as_before_and_can_be_scripted(padded_at):
    model, x = encoder(), torch.randn(32, 7, 32)
    for layer in model.layers:
        layer.linear2.weight[:, :16] = 0
    padding = torch.arange(7) >= torch.randint(2, 8, (32, 1))
    padding = padding if padded_at == "ends" else padding.flip(1)
    small = densenas.shrink(model, x, budget="85%", moves="width").model
    expected = model(x, src_key_padding_mask=padding)
    assert expected[padding].any() == (padded_at == "starts")
    for network in (small, torch.jit.script(small)):
        found = network(x, src_key_padding_mask=padding)
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


class Cross(nn.Module):
    """It asks for the attention's weights, as is the default, and has no use for half its heads."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 4, batch_first=True)
        self.attention.out_proj.weight.data[:, 4:12] = 0

    def forward(self, x):
        return self.attention(x[:, :2], x, x)[0]


def test_the_heads_that_do_nothing_are_the_ones_that_go():
    model, x = Cross().eval(), torch.randn(64, 6, 16)
    small = densenas.shrink(model, x, budget="52%").model
    assert small.attention.num_heads == 2
    torch.testing.assert_close(small(x), model(x), atol=1e-3, rtol=0)


class Reading(Cross):
    def forward(self, x):
        return super().forward(x.to(self.attention.in_proj_weight.dtype))


@pytest.mark.parametrize(("kind", "protect"), [(Reading, ()), (Cross, "1.attention")])
def test_attention_stays_packed_if_it_is_protected_or_its_weights_are_read(kind, protect):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 16)), kind())
    small = densenas.shrink(model, torch.randn(16, 6, 4), budget="80%", protect=protect).model
    assert type(small[1].attention) is nn.MultiheadAttention


def gpt2():
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": 20, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


def test_gpt2_is_factorised_where_its_rank_is_low(tmp_path):
    model, ids = gpt2(), torch.randint(20, (32, 10))
    for block in model.transformer.h:
        block.mlp.c_fc.weight.data = torch.randn(32, 2) @ torch.randn(2, 128) / 20
    found = densenas.shrink(model, [{"input_ids": ids}], budget="90%", moves="rank")
    assert {layer.name[-8:] for layer in found.layers if layer.rank} >= {"mlp.c_fc"}
    torch.testing.assert_close(found.model(ids).logits, model(ids).logits, atol=5e-3, rtol=0)
    densenas.save(found.model, tmp_path / "small.safetensors")
    again = densenas.load(tmp_path / "small.safetensors", into=gpt2()).eval()
    assert again(ids).logits.equal(found.model(ids).logits)


def bert():
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64, "vocab_size": 20}
    config = transformers.BertConfig(**sizes, num_hidden_layers=2, max_position_embeddings=16)
    return transformers.BertForTokenClassification(config).eval()


@pytest.mark.parametrize(
    ("build", "block", "ends", "budget"),
    [
        (gpt2, "transformer.h.0.", ["attn.c_proj", "mlp.c_proj"], "54%"),
        (bert, "bert.encoder.layer.0.", ["attention.output.dense", "output.dense"], "57%"),
    ],
)
def test_a_dropped_attention_or_mlp_runs_no_code(build, block, ends, budget, tmp_path):
    model, ids = build(), torch.randint(1, 20, (32, 10))
    model.config.use_cache = False
    for layer in (model.get_submodule(block + end) for end in ends):
        layer.weight.data *= 1e-6
        layer.bias.data.normal_(std=0.1)
    small = densenas.shrink(model, [{"input_ids": ids}], budget=budget, moves="branch").model
    ran = {op.name for op in record(small, ids, training=False).ops if op.module.startswith(block)}
    assert "add" in ran and ran <= {"add", "new_zeros", "view", "layer_norm"}
    expected = small(ids).logits
    torch.testing.assert_close(expected, model(ids).logits, atol=1e-3, rtol=0)
    assert pickle.loads(pickle.dumps(small))(ids).logits.equal(expected)
    densenas.save(small, tmp_path / "small.safetensors")
    again = densenas.load(tmp_path / "small.safetensors", into=build()).eval()
    torch.testing.assert_close(again(ids).logits, expected)
    if small.can_generate():
        texts = [small.generate(ids[:1], max_length=16, use_cache=on) for on in (True, False)]
        assert texts[0].equal(texts[1])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))
        nn.init.zeros_(self.mlp[2].bias)

    def forward(self, x):
        return 2 * self.mlp(x)


class Summed(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.head = Scaled(), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(x + self.branch(x))


def test_a_dropped_mlp_leaves_its_mean_and_what_follows_it_still_runs():
    model, x = Summed(), torch.randn(64, 8) + 3
    small = densenas.shrink(model, x, budget="10%", moves="branch").model
    torch.testing.assert_close(small.branch(x)[0], model.branch(x).mean(0), atol=0.1, rtol=0)
    assert torch.compile(small, backend="eager")(x).equal(small(x))
    assert "tanh" not in {op.name for op in record(small, x, training=False).ops}
