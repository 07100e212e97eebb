"""Whatever `export` writes gives the model's outputs for every input that the file takes."""

import math
import warnings

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import densenas
from densenas.deploy import onnx_graph, serialised


def exported(model, example, folder, **options):
    with warnings.catch_warnings(action="ignore"):
        densenas.export(model, example, folder / "a.onnx", **options)
    return onnxruntime.InferenceSession(folder / "a.onnx")


def output(session, x):
    return torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


def free_axes(session):
    return [a for a, size in enumerate(session.get_inputs()[0].shape) if isinstance(size, str)]


class Pooled(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.conv, self.other, self.before = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1), before

    def forward(self, x):
        return self.conv(self.before(self, x)).amax((2, 3))


def zeroed_when_wide(_, x):
    x = x.clone()
    if x.shape[3] > 100:
        x[:, :1].zero_()
    return x


BRANCHES = {
    "wide": lambda _, x: functional.avg_pool2d(x, 2) if x.shape[3] > 256 else x,
    "very large": lambda _, x: -x if min(x.shape[2:]) > 3000 else x,
    "area": lambda _, x: -x if x.numel() > 3e6 else x,
    "small": lambda _, x: -x if x.size(2) < 20 else x,
    "upright": lambda _, x: x[..., :8, :] if x.shape[2] > 2 * x.shape[3] else x,
    "a number alone": lambda _, x: x * (2 if x.shape[3] > 2000 else 1),
    "other weights": lambda net, x: (net.other if x.shape[3] > 999 else net.conv)(x)[:, :3],
    "through a view": zeroed_when_wide,
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_on_size_fixes_the_size_and_leaves_the_batch_free(branch, tmp_path):
    model, x = Pooled(BRANCHES[branch]), torch.rand(3, 3, 32, 32)
    session = exported(model, x[:1], tmp_path, free_batch=branch != "area")
    assert free_axes(session) == [0] * (branch != "area")
    x = x[: 1 if branch == "area" else 3]
    torch.testing.assert_close(output(session, x), model(x))


def test_a_branch_on_the_batch_fixes_that_too(tmp_path):
    model = Pooled(lambda _, x: -x if len(x) > 64 else x)
    assert free_axes(exported(model, torch.rand(2, 3, 4, 4), tmp_path, free_batch=True)) == []


def checked(_, x):
    if x.shape[1] != 3 or x.shape[2] < 4:
        raise ValueError("Give a picture.")
    return x


def padded(_, x):
    return functional.pad(x, (0, math.ceil(x.shape[3] / 8) * 8 - x.shape[3]), value=2)


@pytest.mark.parametrize("before", [checked, padded])
def test_python_that_reads_sizes_but_takes_one_path_leaves_them_free(before, tmp_path):
    session = exported(model := Pooled(before), torch.rand(1, 3, 30, 30), tmp_path)
    for x in (torch.rand(1, 3, 5, 600), torch.rand(1, 3, 41, 19)):
        torch.testing.assert_close(output(session, x), model(x))


def test_a_branch_on_the_data_is_refused(tmp_path):
    model = Pooled(lambda _, x: -x if x.mean() > 5 else x)
    with pytest.raises(densenas.DenseNASError, match="cannot export"):
        densenas.export(model, torch.rand(1, 3, 8, 8), tmp_path / "a.onnx")


def test_an_operation_that_tracing_lacks_exports_in_silence(tmp_path, capfd):
    session = exported(model := Pooled(lambda _, x: x.diff()), torch.rand(1, 3, 8, 8), tmp_path)
    torch.testing.assert_close(output(session, x := torch.rand(1, 3, 5, 21)), model(x))
    assert capfd.readouterr() == ("", "")


def test_a_tied_embedding_is_stored_once(tmp_path):
    model = nn.Sequential(nn.Embedding(500, 16), nn.Linear(16, 500, bias=False))
    model[1].weight, ids = model[0].weight, torch.randint(500, (1, 9))
    torch.testing.assert_close(output(exported(model, ids[:, :4], tmp_path), ids), model(ids))
    assert (tmp_path / "a.onnx").stat().st_size < 1.1 * 4 * 500 * 16


def test_a_pruned_copy_takes_the_free_axes_of_its_original(monkeypatch):
    def flat(width):
        layers = nn.Conv2d(3, width, 3), nn.Conv2d(width, 3, 1), Pooled(checked)
        return onnx_graph.flattened(nn.Sequential(*layers), torch.rand(1, 3, 9, 9))

    first, pruned, x = onnx_graph.onnx_graph(flat(8), True), flat(4), torch.rand(2, 3, 30, 11)
    monkeypatch.delattr(onnx_graph, "other_sizes")
    monkeypatch.delattr(onnx_graph, "SizeBranches")
    session = onnx_graph.session(onnx_graph.onnx_graph(pruned, True, like=first))
    torch.testing.assert_close(output(session, x), pruned(x)[0])


class Standardised(nn.Module):
    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        return centred / (centred * centred).mean(1, keepdim=True).add(1e-12).sqrt()


def fitted_norm(x):
    norm = nn.BatchNorm1d(4, momentum=1)
    norm(x)
    return norm


def large_then_small(_):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    first.weight.data *= 1e6
    second.weight.data *= 1e-9
    return nn.Sequential(first, nn.ReLU(), second)


@pytest.mark.parametrize("first", [fitted_norm, lambda _: Standardised(), large_then_small])
def test_half_precision_keeps_in_float_what_would_overflow(first, tmp_path):
    x = torch.randn(500, 4) * torch.tensor([1, 10, 500, 2000])
    model = nn.Sequential(first(x), nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 64)).eval()
    session = exported(model, x[:1] / 100, tmp_path, half=True, free_batch=True)
    made, expected = output(session, x.half()), model(x)
    assert made.dtype == torch.float16
    assert (made - expected).abs().max() < 0.01 * expected.abs().max()
    assert (tmp_path / "a.onnx").stat().st_size < 2.3 * 256 * 70
    # A CPU computes most float16 nodes in float32, so it would hide an overflow between two.
    graph = onnx.shape_inference.infer_shapes(
        onnx.load(tmp_path / "a.onnx"), strict_mode=True
    ).graph
    halves = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == 10}
    assert not [n for n in graph.node if n.op_type in ("Mul", "Sqrt") and n.output[0] in halves]


def test_half_precision_refuses_an_output_that_it_cannot_hold(tmp_path):
    model = nn.Linear(2, 1)
    model.bias.data += 3e5
    with pytest.raises(densenas.DenseNASError, match="65,504"):
        densenas.export(model, torch.rand(1, 2), tmp_path / "a.onnx", half=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("half", [False, True])
def test_weights_past_protobufs_limit_go_in_a_second_file(half, tmp_path, monkeypatch):
    monkeypatch.setattr(serialised, "MOST_BYTES", 10_000)
    model, x = nn.Sequential(nn.Linear(99, 99), nn.Linear(99, 99)), torch.rand(1, 99)
    densenas.export(model, x, tmp_path / "first" / "a.onnx", half=half)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert sorted(file.name for file in moved.iterdir()) == ["a.onnx", "a.onnx.data"]
    assert (moved / "a.onnx").stat().st_size < 10_000
    made = output(onnxruntime.InferenceSession(moved / "a.onnx"), x.half() if half else x)
    torch.testing.assert_close(made.float(), model(x), atol=2e-3 if half else 1e-5, rtol=0)


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, **options):
        return self.model(input_ids, **options)


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper])
def test_a_language_model_gives_its_cache_only_when_asked(wrap, tmp_path):
    lib = pytest.importorskip("transformers")
    config = lib.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=64)
    model, ids = wrap(lib.GPT2LMHeadModel(config)).eval(), torch.randint(50, (1, 40))
    session = exported(model, ids[:, :6], tmp_path)
    assert [made.name for made in session.get_outputs()] == ["output"]
    torch.testing.assert_close(output(session, ids), model(ids).logits)
    asked = onnx_graph.flattened(model, {"input_ids": ids, "use_cache": True})
    assert len(asked(ids)) > 1
