from itertools import islice

import pytest
import torch

import densenas
from densenas.darts.search import Search, SearchSettings
from densenas.errors import Stopped
from densenas.tasks.sr.data_settings import DataSettings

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


@pytest.fixture
def replays(monkeypatch):
    """Counts the replays of CUDA graphs."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(g), replay(g)))
    return seen


@pytest.mark.parametrize("order", [1, 2])
def test_a_replayed_search_of_images_equals_one_on_the_cpu(order, replays):
    def searched(device):
        torch.manual_seed(0)
        model, task = small_asdcn().double(), densenas.SuperResolution()
        options = {"optimizer": "muon", "weight_decay": 1, "precision": "full", "warmup": 0.25}
        densenas.search(model, task, steps=12, order=order, device=device, **options)
        return model.cpu().state_dict()

    assert_same_state(searched("cuda"), searched("cpu"), rtol=1e-4, atol=1e-6)
    assert len(replays) == (12 - 3) + (9 - 3)


def test_a_replay_keeps_dropout_and_statistics_moving_and_resumes(tmp_path, replays):
    def loop(graphs):
        torch.manual_seed(0)
        settings = SearchSettings(steps=20, warmup=0, precision="full", cuda_graphs=graphs)
        return Search(Tabular().double(), tabular_task(), settings, device="cuda")

    plain, resumed = loop("auto"), loop(True)
    plain.run()
    assert not replays, "the user's own code is replayed only when they ask"
    with pytest.raises(Stopped):
        loop(True).run((), tmp_path / "checkpoint", iter([False] * 10 + [True]).__next__)
    resumed.run((), tmp_path / "checkpoint")
    assert replays
    assert_same_state(resumed.model.state_dict(), plain.model.state_dict(), rtol=1e-4, atol=1e-6)


def test_a_step_that_reads_a_value_or_has_another_shape_is_not_replayed(replays):
    def trained(graphs, sizes, loss):
        torch.manual_seed(0)
        data = [(x, 2 * x) for x in map(torch.randn, sizes)]
        model, task = torch.nn.Linear(1, 1), densenas.Task(data, data, loss)
        densenas.retrain(model, task, steps=12, lr=0.1, precision="full", cuda_graphs=graphs)
        return model.state_dict()

    def reading(output, target):
        error = (output - target).abs().mean()
        return error if error.item() > 1 else 0 * error

    even, uneven = [(4, 1)] * 3, [(4, 1), (4, 1), (3, 1)]
    for sizes, loss, count in [(even, reading, 0), (uneven, torch.nn.functional.l1_loss, 6)]:
        replayed, plain = trained(True, sizes, loss), trained(False, sizes, loss)
        assert_same_state(replayed, plain, rtol=1e-4, atol=1e-6)
        assert len(replays) == count


def test_a_step_that_cannot_be_recorded_runs_plainly(replays):
    def loss(output, target):
        torch.cuda.current_stream().query()
        return (output - target).abs().mean()

    def trained(graphs):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 2))
        data = [(torch.randn(8, 2), torch.randn(8, 2))]
        task = densenas.Task(data, data, loss)
        densenas.retrain(model, task, steps=8, lr=0.1, precision="full", cuda_graphs=graphs)
        return model.state_dict()

    with pytest.warns(UserWarning, match="without CUDA graphs"):
        fallen_back = trained(True)
    assert not replays
    assert_same_state(fallen_back, trained(False), rtol=1e-4, atol=1e-6)


def test_batches_made_on_the_gpu_are_the_cpus_and_never_wait():
    task = densenas.SuperResolution(3, DataSettings(recolour=0.5))
    batches = task.batches_for(torch.device("cuda", 0), "all", seed=1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        made = list(islice(batches, 5))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert made[0][0].is_cuda
    torch.testing.assert_close(made, list(islice(task.batches("all", 1), 5)), check_device=False)
