import onnxruntime
import pytest
import torch

import densenas
from densenas.deploy.folding import fold_scales
from densenas.deploy.latency import Stopwatch, sized
from densenas.deploy.runtimes import RUNTIMES
from densenas.deploy.runtimes.base import Target
from densenas.runs.configuration.contract import _random_genotype
from densenas.search_spaces.crdn import CRDN
from densenas.shrinking.controls import rule_of_thumb
from densenas.space.wiring import Wiring
from densenas.tasks.sr.task import example_720p

from toys import parameter_count, small_asdcn, with_random_alpha


def derived_crdn():
    supernet = with_random_alpha(CRDN(3, blocks=1, units=2, layers=3, channels=4, growth=2))
    return densenas.extract(supernet, rule_of_thumb(Wiring(supernet)))


def derived_asdcn():
    supernet = small_asdcn(scale=4, tail="attention", tail_channels=4)
    return densenas.extract(supernet, _random_genotype(Wiring(supernet), 0))


def run(path, x):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(["output"], {"input": x.numpy()})[0])


@pytest.mark.parametrize("make", [derived_crdn, derived_asdcn])
def test_onnx_matches_pytorch_at_other_sizes(tmp_path, make):
    network, path = make(), tmp_path / "model.onnx"
    densenas.export(network, torch.rand(1, 3, 16, 16), path)
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert b"site-packages" not in path.read_bytes()
    for size in [(1, 1), (7, 31), (40, 23)]:
        x = torch.rand(1, 3, *size)
        torch.testing.assert_close(run(path, x), network(x), atol=1e-4, rtol=0)


def test_half_precision_with_a_free_batch(tmp_path):
    network, path = derived_crdn(), tmp_path / "model.onnx"
    densenas.export(network, torch.rand(1, 3, 16, 16), path, half=True, free_batch=True)
    for batch in (1, 3):
        x = torch.rand(batch, 3, 9, 12)
        assert run(path, x.half()).dtype == torch.float16
        torch.testing.assert_close(run(path, x.half()).float(), network(x), atol=5e-3, rtol=0)


def test_a_derived_network_goes_through_torch_export():
    network, x = derived_asdcn(), torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(torch.export.export(network, (x,)).module()(x), network(x))


def test_residual_scales_fold_away():
    network, x = derived_crdn(), torch.rand(1, 3, 8, 8)
    expected = network(x)
    assert "* 0.1" in network.code
    assert "* 0.1" not in fold_scales(network).code
    torch.testing.assert_close(network(x), expected)


def test_a_size_is_width_by_height():
    assert sized(example_720p(2), "64x36")[0].shape == (1, 3, 36, 64)
    assert sized(example_720p(4), None)[0].shape == (1, 3, 180, 320)
    with pytest.raises(densenas.DenseNASError, match="does not fit"):
        sized((torch.ones(1, 8),), "64x36")


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_the_stopwatch_runs_the_network_in_either_runtime(runtime):
    network = derived_crdn()
    watch = Stopwatch(
        network, example_720p(3), Target(RUNTIMES[runtime], torch.device("cpu"), input_size="12x8")
    )
    (output,) = watch._dense() if runtime == "onnx" else [watch._dense()]
    torch.testing.assert_close(torch.as_tensor(output), network(*watch.inputs))


@pytest.mark.parametrize("make", [derived_crdn, derived_asdcn])
def test_for_inference_computes_the_same_with_no_concatenation(make):
    network, x = make(), torch.rand(2, 3, 7, 9)
    fast = densenas.for_inference(network, torch.rand(1, 3, 4, 4))
    assert ("torch.cat" in network.code, "torch.cat" in fast.code) == (True, False)
    assert parameter_count(fast) == parameter_count(network)
    torch.testing.assert_close(fast(x), network(x))
