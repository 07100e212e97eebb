"""Python around a concatenation stays live, or raises; it is never silently frozen."""

import math
import random
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from densenas import DenseNASError, Junction, relax
from densenas.space.relaxing.relax import skipped

SIZES = ((8, 8), (11, 13), (8, 10), (9, 16), (12, 12), (6, 7))
Pair = namedtuple("Pair", "first second")


@dataclass
class Result:
    image: torch.Tensor


class Moody(nn.Module):
    def forward(self, x):
        return x + 1 if x.mean() > 0 and self.training else x[..., : x.shape[-1]].cos()


class PadAndTell(nn.Module):
    def forward(self, x):
        return F.pad(x, (0, x.shape[-1] % 4)), x.shape[2:]


class Stash(nn.Sequential):
    def forward(self, x):
        self.kept = self[0](x)
        return self.kept.sin()


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


def body(self, x):
    return self.out(torch.cat([self.a(x), self.b(x)], 1))


def pad_by_remainder(self, x):
    _, _, h, w = x.size()
    return body(self, F.pad(x, (0, -w % 4, 0, (4 - h % 4) % 4), "reflect"))[..., :h, :w]


def pad_through_floats(self, x):
    h, w = (int(math.ceil(float(size) / 4) * 4.0) - size for size in x.shape[-2:])
    return body(self, F.pad(x, (0, w, 0, h)))


def pad_if_needed(self, x):
    h, w = x.shape[2] % 4, x.shape[3] % 4
    if h or w:
        x = F.pad(x, (0, 4 - w, 0, 4 - h))
    y = body(self, x)
    return y[:, :, : h - 4] if h > 0 else y


def resize_if_needed(self, x):
    up = F.interpolate(self.a(F.avg_pool2d(x, 2)), scale_factor=2)
    if up.shape[2:] != x.shape[2:]:
        up = F.interpolate(up, size=x.shape[2:], mode="bilinear")
    return self.out(torch.cat([up, self.b(x)], 1))


def pad_in_a_loop(self, x):
    for _ in range(2):
        if x.size(-1) % 2:
            x = F.pad(x, (1, 0))
        x = F.max_pool2d(x, (1, 2))
    return body(self, x)


def check_types_and_values(self, x):
    assert torch.jit.isinstance(x, torch.Tensor) and isinstance(x.shape, torch.Size)
    assert isinstance(x.shape[2], int) and x.dim() == 4 and x.shape[1] == 3
    assert torch.isfinite(x).all()
    return body(self, x)


def make_tensors(self, x):
    n, _, h, w = x.shape
    ramp = torch.linspace(0, 1, w, device=x.device, dtype=x.dtype) + torch.zeros(n, 1, h, w)
    return 1 - body(self, x + ramp) ** 2 / x.max().item() + 2 / (h * x.new_ones(1)) ** 0.5


def write_in_place(self, x):
    x *= 2
    y = body(self, x)
    y[:, :2] += x[:, 1:]
    y.data[0] = 1
    return {"y": y, "more": Pair([x], y.mT.max(1).values), "width": y.shape[-1]}


@pytest.mark.parametrize(
    "forward",
    [
        *(pad_by_remainder, pad_through_floats, pad_if_needed, resize_if_needed, pad_in_a_loop),
        *(check_types_and_values, make_tensors, write_in_place),
    ],
)
@pytest.mark.parametrize("start", [0, 1], ids=["even", "odd"])
def test_sizes_stay_live(net, exactly, forward, start):
    assert exactly(net(forward), SIZES[start:] + SIZES[:start]).out.sources == {"a": 4, "b": 2}


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: body(self, x if x.shape[-1] < 100 else -x),
        lambda self, x: body(self, x) * len(range(x.shape[-1] // 100 + 1)),
    ],
)
def test_a_path_that_was_never_seen_raises(net, exactly, forward):
    relaxed = exactly(net(forward))
    with pytest.raises(DenseNASError, match=r"another path .* test_python_code.py:\d+"):
        relaxed(torch.randn(1, 3, 4, 100))


def test_a_head_that_only_trains(net, exactly):
    def forward(self, x):
        y = torch.cat([self.a(x), self.b(x)], 1)
        if self.training:
            return Pair(self.out(y), self.head(y).mean() + torch.randn_like(x))
        return self.out(y)

    relaxed = exactly(net(forward, head=nn.Conv2d(6, 1, 1)))
    assert isinstance(relaxed.out, Junction)
    assert "one mode" in skipped(relaxed)["head"]


def test_dropout_that_is_always_on_stays_on(net, exactly):
    exactly(net(lambda self, x: self.out(F.dropout(torch.cat([self.a(x), self.b(x)], 1)))))


def test_modules_away_from_concatenations_keep_their_python(net, exactly):
    def forward(self, x):
        padded, (h, w) = self.pad(self.moody(x))
        return body(self, padded)[..., :h, :w]

    assert type(exactly(net(forward, moody=Moody(), pad=PadAndTell()), SIZES).moody) is Moody


def test_a_result_that_is_passed_on_as_an_attribute(net, exactly):
    def forward(self, x):
        return body(self, self.stash(x)) + self.stash.kept.mean()

    exactly(net(forward, stash=Stash(nn.Conv2d(3, 3, 1))))


def test_gradients_are_those_of_the_original(net):
    def forward(self, x):
        with torch.no_grad():
            scale = self.a(x).mean()
        return checkpoint(body, self, x * scale, use_reentrant=False) * self.gain

    model, x = net(forward, gain=nn.Parameter(torch.tensor(2.0))), torch.randn(2, 3, 5, 5)
    relaxed = relax(model, x)
    for module in (model, relaxed):
        module(x).square().sum().backward()
    torch.testing.assert_close(relaxed.a.weight.grad, model.a.weight.grad)
    torch.testing.assert_close(relaxed.gain.grad, model.gain.grad)


def test_a_dataclass_output_and_another_dtype(net):
    def forward(self, x):
        return Result(body(self, x + self.offset) + torch.ones(1, dtype=x.dtype) / 3)

    model, x = net(forward, offset=torch.tensor(0.5)), torch.randn(1, 3, 4, 4)
    relaxed = relax(model, x).double()
    expected = model.double()(x.double()).image
    torch.testing.assert_close(relaxed(x.double()).image, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: body(self, x if x.sum() > 0 else -x), r"values \(test_python_code.py:\d+"),
        (lambda self, x: body(self, x if x.sum().item() > 0 else -x), "values"),
        (lambda self, x: body(self, torch.from_numpy(x.numpy())), "values"),
        (lambda self, x: body(self, Reverse.apply(x)), "autograd Function"),
        (lambda self, x: body(self, x * (random.random() < 2)), "computes something else"),
    ],
)
def test_what_a_graph_cannot_hold_is_an_error(net, forward, message):
    with pytest.raises(DenseNASError, match=message):
        relax(net(forward), torch.randn(1, 3, 4, 4))


def test_an_untraceable_block_is_left_whole(net, exactly):
    block = net(lambda self, x: body(self, x if x.sum() > 0 else -x)[:, :3])
    relaxed = exactly(net(lambda self, x: body(self, self.block(x)), block=block))
    assert "test_python_code.py" in skipped(relaxed)["block"]


class Tokens(nn.Module):
    """Concatenates the features of sequences, after `prepare`."""

    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.embed = prepare, nn.Embedding(9, 3)
        self.first, self.mix = nn.Linear(3, 3), nn.Linear(6, 2)

    def forward(self, tokens, names=None):
        x = self.prepare(self.embed(tokens), names)
        return self.mix(torch.cat([x, self.first(x)], -1))


def checked(x, names):
    if (
        not x.isfinite().all()  # a condition may take several lines
        or x.max() > 100
    ):
        # A comment may stand here, and so may a statement.
        message = "not finite"
        raise ValueError(message)
    return x


def test_a_check_is_known_however_it_is_laid_out():
    model, tokens = Tokens(checked), torch.randint(9, (2, 4))
    torch.testing.assert_close(relax(model, tokens)(tokens), model(tokens))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_branch_on_a_sequence_s_length_stays_live(axis):
    model = Tokens(lambda x, _: x.narrow(axis, 0, 8) if x.shape[axis] > 8 else x)
    relaxed = relax(model, torch.randint(9, (6, 6)))
    for length in (5, 13):
        tokens = torch.randint(9, (length, length))
        torch.testing.assert_close(relaxed(tokens), model(tokens))


def test_a_length_that_tracing_would_freeze_is_noticed():
    model = Tokens(lambda x, _: x * float(f"{x.shape[1]}"))
    with pytest.raises(DenseNASError, match="computes something else"):
        relax(model, torch.randint(9, (1, 6)))


class Lengths(nn.Module):
    def forward(self, x, names):
        return x * torch.tensor([len(name) for name in names]).view(-1, 1, 1)


@pytest.mark.parametrize("prepare", [lambda x, _: x, lambda x, names: x * len(names), Lengths()])
def test_a_list_of_strings_stays_live(prepare):
    model, tokens = Tokens(prepare), torch.randint(9, (3, 4))
    relaxed = relax(model, (tokens[:2], ["a", "bb"]))
    torch.testing.assert_close(relaxed(tokens, ["ccc"] * 3), model(tokens, ["ccc"] * 3))


def test_a_list_of_strings_that_traced_code_reads_is_fixed():
    model, tokens = Tokens(lambda x, names: -x if "flip" in names else x), torch.randint(9, (2, 4))
    relaxed = relax(model, (tokens, ["flip"]))
    torch.testing.assert_close(relaxed(tokens, ["flip"]), model(tokens, ["flip"]))
    with pytest.raises(DenseNASError, match="another path"):
        relaxed(tokens, ["keep"])
