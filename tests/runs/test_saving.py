"""What `save` writes opens again, and computes the same."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import densenas

from toys import parameter_count, small_asdcn

pytestmark = pytest.mark.filterwarnings("ignore:.*RUINED")
X = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))


def shrunk(model, budget="60%"):
    return densenas.shrink(model, X, budget=budget).model


@pytest.fixture(scope="module")
def small():
    return shrunk(mlp())


@pytest.fixture
def reopened(tmp_path):
    def reopen(model, into):
        densenas.save(model, tmp_path / "a.safetensors")
        return densenas.load(tmp_path / "a.safetensors", into=into)

    return reopen


def compiled(model):
    return torch.compile(model, backend=lambda graph, _: graph.forward)


WRAPPERS = {
    "sequential": lambda model: nn.Sequential(model, nn.Softmax(1)),
    "parallel": nn.DataParallel,
    "compiled": compiled,
    "nested": lambda model: nn.DataParallel(nn.Sequential(nn.Linear(8, 8), compiled(model))),
    "shared": lambda model: nn.Sequential(nn.Sequential(model), model),
    "two": lambda model: nn.Sequential(model, copy.deepcopy(model)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_module_that_holds_a_shrunk_one_opens(wrap, small, reopened):
    held, into = wrap(small), wrap(mlp())
    size, again = parameter_count(into), reopened(held, into)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(again(X), held(X))
        torch.testing.assert_close(reopened(again, again)(X), held(X))
    assert type(again) is type(held)
    assert (parameter_count(again), parameter_count(into)) == (parameter_count(held), size)


@pytest.mark.parametrize("wrap", [nn.DataParallel, compiled])
def test_how_a_model_is_run_is_not_in_its_file(wrap, small, reopened, tmp_path):
    torch.testing.assert_close(reopened(wrap(small), mlp())(X), small(X))
    torch.testing.assert_close(reopened(small, nn.DataParallel(mlp()))(X), small(X))
    densenas.save(wrap(upscaler := small_asdcn()), tmp_path / "b.safetensors")
    assert parameter_count(densenas.load(tmp_path / "b.safetensors")) > 0.9 * parameter_count(
        upscaler
    )


def test_parts_and_the_whole_may_be_shrunk_in_any_order(small, reopened):
    whole = shrunk(nn.Sequential(small, nn.Tanh(), mlp()), "80%")
    whole[2] = densenas.shrink(whole[2], whole[:2](X).detach(), budget="80%").model
    whole = shrunk(whole, "80%")
    torch.testing.assert_close(reopened(whole, nn.Sequential(mlp(), nn.Tanh(), mlp()))(X), whole(X))


def test_a_shrunk_wrapper_opens(reopened):
    small = shrunk(nn.DataParallel(mlp()))
    torch.testing.assert_close(reopened(small, nn.DataParallel(mlp()))(X), small(X))


def test_a_derived_supernet_opens_inside_another_module(reopened):
    genotype = densenas.Genotype({
        "blocks.0.layer1": {"input": "full"},
        "blocks.0.layer2": {"input": "cut", "layer1": "pointwise"},
    })  # fmt: skip
    model, x = (
        nn.Sequential(densenas.extract(small_asdcn(layers=2), genotype)),
        torch.rand(1, 3, 5, 5),
    )
    torch.testing.assert_close(reopened(model, nn.Sequential(small_asdcn(layers=2)))(x), model(x))
    with pytest.raises(densenas.DenseNASError, match=r"relax.* as its '0'"):
        reopened(model, nn.Sequential(mlp()))


def tied():
    model = nn.Sequential(nn.Embedding(1000, 8), nn.Linear(8, 1000, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(reopened, tmp_path):
    again = reopened(model := tied(), tied())
    assert (tmp_path / "a.safetensors").stat().st_size < 1.1 * 4 * 8000
    assert again[0].weight is again[1].weight and again[0].weight.equal(model[0].weight)


def test_weights_that_were_untied_do_not_overwrite_each_other(reopened):
    model = tied()
    model[1].weight = nn.Parameter(torch.randn(1000, 8))
    torch.testing.assert_close(reopened(model, tied()).state_dict(), model.state_dict())


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("frequencies", 1.3 ** -torch.arange(8.0), persistent=False)


@pytest.mark.parametrize("buffer", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("into", [torch.float32, torch.bfloat16])
def test_a_buffer_outside_the_state_keeps_its_type_and_values(buffer, into, reopened):
    model = Rotary().bfloat16()
    model.frequencies = Rotary().frequencies.to(buffer)
    again = reopened(model, Rotary().to(into))
    assert again.weight.dtype == torch.bfloat16
    torch.testing.assert_close(again.frequencies, model.frequencies, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ESRGAN", "SwinIR"])
def test_a_community_upscaler_is_padded_as_by_spandrel_and_pickles(name, tmp_path):
    spandrel = pytest.importorskip("spandrel")
    from spandrel.architectures import ESRGAN, SwinIR

    if name == "ESRGAN":
        model = ESRGAN.ESRGAN(in_nc=12, num_filters=8, num_blocks=1, scale=4, shuffle_factor=2)
    else:
        options = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 8, "upscale": 2}
        model = SwinIR.SwinIR(**options, upsampler="pixelshuffledirect")
    torch.save(model.state_dict(), file := tmp_path / "theirs.pth")
    theirs, ours = spandrel.ModelLoader().load_from_file(file), densenas.load(file)
    for size in [(21, 18), (3, 5), (1, 2)]:
        x = torch.rand(1, 3, *size)
        torch.testing.assert_close(ours(x).clamp(0, 1), theirs(x))
    code = (
        "import pickle, sys; net, x, y = pickle.load(sys.stdin.buffer); assert net(x).allclose(y)"
    )
    if name == "ESRGAN":
        subprocess.run(
            [sys.executable, "-c", code], input=pickle.dumps((ours, x, ours(x).data)), check=True
        )
    torch.testing.assert_close(pickle.loads(pickle.dumps(ours))(x), ours(x))
