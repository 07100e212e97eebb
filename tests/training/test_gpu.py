import pytest
import torch

import densenas
from densenas.errors import Stopped
from densenas.searching.darts import Search, SearchSettings

from toys import Tabular, assert_same_state, small_asdcn, tabular_task, upscaling_task

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("order", [1, 2])
def test_a_search_on_the_gpu_equals_one_on_the_cpu(order):
    def searched(device):
        torch.manual_seed(0)
        model, task = small_asdcn().double(), upscaling_task(torch.float64)
        densenas.search(model, task, steps=8, order=order, precision="full", device=device)
        return model.cpu().state_dict()

    assert_same_state(searched("cuda"), searched("cpu"), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("compile", [False, True])
def test_mixed_precision_learns(compile):
    options = {"steps": 100, "lr": 5e-3, "optimizer": "muon", "compile": compile}
    history = densenas.search(small_asdcn(), upscaling_task(), **options).history
    assert history[-1]["metrics"]["loss"] < 0.5 * history[0]["metrics"]["loss"]


@pytest.mark.parametrize("order", [1, 2])
def test_a_step_never_waits_for_the_device(order):
    settings = SearchSettings(order=order, warmup=0, optimizer="muon")
    loop = Search(small_asdcn(), upscaling_task(), settings, device="cuda")
    loop.advance()
    loop.step = 1
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = loop.advance()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.is_cuda


def test_a_search_moves_from_the_gpu_to_the_cpu(tmp_path):
    def loop(device):
        return Search(Tabular(), tabular_task(), SearchSettings(steps=10), device=device)

    with pytest.raises(Stopped):
        loop("cuda").run((), tmp_path / "checkpoint", iter([False] * 5 + [True]).__next__)
    seen = []
    loop("cpu").run([lambda progress: seen.append(progress.step)], tmp_path / "checkpoint")
    assert seen == [5, 6, 7, 8, 9, 10]


def test_deriving_on_the_gpu_agrees_with_the_cpu():
    model, task = small_asdcn().double(), upscaling_task(torch.float64)
    on_cpu = densenas.derive(model, task, threshold=0.34).model.state_dict()
    on_gpu = densenas.derive(model.cuda(), task, threshold=0.34).model.cpu().state_dict()
    assert_same_state(on_gpu, on_cpu, rtol=1e-6, atol=1e-8)
    found = densenas.derive(model, task, budget="60%")
    assert found.cost.params <= 0.6 * found.dense_cost.params
