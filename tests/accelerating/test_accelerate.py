import json
import math

import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import densenas
from densenas.accelerating import bench
from densenas.accelerating.bench import Bench
from densenas.deploy import latency
from densenas.deploy.runtimes.onnx import OnnxRuntime
from densenas.shrinking.search.floor import FINEST_CUT, search_cuts

pytestmark = pytest.mark.usefixtures("fewer_bytes_are_faster")


def blobs(count):
    labels = torch.randint(10, (count,))
    centres = torch.randn(10, 32, generator=torch.Generator().manual_seed(1))
    return centres[labels] + 1.5 * torch.randn(count, 32), labels


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    layers = nn.Linear(32, 192), nn.ReLU(), nn.Linear(192, 192), nn.ReLU(), nn.Linear(192, 10)
    model = nn.Sequential(*layers)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for x, labels in map(blobs, [128] * 200):
        optimiser.zero_grad()
        functional.cross_entropy(model(x), labels).backward()
        optimiser.step()
    return model.eval()


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(latency, "MOST_ROUNDS", 7)


def points_lost(model, result):
    """By labels that no search saw."""
    x, labels = blobs(20_000)
    if isinstance(result, nn.Module):
        logits = result(x)
    else:
        logits = torch.tensor(
            onnxruntime.InferenceSession(result).run(None, {"input": x.numpy()})[0]
        )
    before, after = ((y.argmax(1) == labels).float().mean() for y in (model(x), logits))
    return 100 * float(before - after)


def test_it_prunes_and_quantises_within_the_floor_and_shows_its_evidence(classifier, tmp_path):
    file, chart, stages = tmp_path / "fast.onnx", tmp_path / "chart.svg", set()
    options = {"outputs": "classes", "chart": chart, "callbacks": [lambda p: stages.add(p.stage)]}
    fast = densenas.accelerate(classifier, blobs(1000)[0], file, max_drop=0.01, **options)
    assert points_lost(classifier, file) < 1
    assert (fast.precision, fast.best.is_confirmed, fast.fidelity.samples) == ("int8", True, 350)
    assert fast.bytes == file.stat().st_size < 0.8 * fast.int8.bytes < fast.float_bytes / 4
    rows = [line.split("  ")[0] for line in str(fast).splitlines()[1:4]]
    assert rows == ["float32", "int8", fast.best.name]
    assert all(candidate.name in chart.read_text() for candidate in fast.candidates)
    assert json.loads(json.dumps(fast.to_dict()))["result"]["macs"] == fast.best.macs < 0.8
    assert {"calibrate", "measure", "confirm"} <= stages
    assert classifier[2].weight.shape == (192, 192)


def test_it_says_when_int8_alone_wins(classifier, tmp_path):
    data, file = blobs(400)[0], tmp_path / "fast.onnx"
    fast = densenas.accelerate(
        classifier, data, file, max_drop=0.05, outputs="classes", protect="*"
    )
    assert fast.best is fast.int8
    assert "int8 alone wins" in str(fast)


def test_a_wrong_name_to_protect_is_refused_before_any_file(classifier, tmp_path):
    with pytest.raises(densenas.DenseNASError, match="no module 'head'"):
        densenas.accelerate(classifier, blobs(8)[0], tmp_path / "a.onnx", protect="head")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [1, 2])
def test_too_few_samples_change_nothing(classifier, tmp_path, count):
    data, options = blobs(count)[0], {"max_drop": 0.01, "outputs": "classes"}
    with pytest.warns(UserWarning, match="cannot tell"):
        file = densenas.export(classifier, data[:1], tmp_path / "a.onnx", int8=data, **options)
    with pytest.warns(UserWarning, match="cannot tell"):
        small = densenas.shrink(classifier, data, **options)
    assert (file.precision, small.cost) == ("float32", small.dense_cost)


def test_ctrl_c_leaves_the_best_so_far(classifier, tmp_path):
    def interrupt(progress):
        if progress.stage == "measure":
            raise KeyboardInterrupt

    file, options = tmp_path / "fast.onnx", {"outputs": "classes", "callbacks": [interrupt]}
    fast = densenas.accelerate(classifier, blobs(1000)[0], file, **options)
    assert (fast.best.name, fast.bytes) == ("int8", file.stat().st_size)
    assert "interrupted" in str(fast)
    assert points_lost(classifier, file) < 1


def test_a_time_limit_still_leaves_a_right_file(classifier, tmp_path):
    fast = densenas.accelerate(classifier, blobs(64)[0], tmp_path / "a.onnx", time_limit=1e-9)
    assert "time ran out" in str(fast)
    assert (fast.precision, points_lost(classifier, tmp_path / "a.onnx")) == ("float32", 0)


def test_shrink_takes_a_drop_in_place_of_a_budget(classifier):
    data = blobs(1000)[0]
    careful, bold = (
        densenas.shrink(classifier, data, max_drop=drop, outputs="classes", samples=1000)
        for drop in (0.005, 0.1)
    )
    assert bold.cost.params < careful.cost.params < 0.7 * careful.dense_cost.params
    assert points_lost(classifier, careful.model) < 0.5
    assert points_lost(classifier, bold.model) < 10
    assert careful.fidelity.high <= 0.005


def test_ctrl_c_in_shrink_keeps_what_was_confirmed(classifier):
    def interrupt(progress):
        repairs.extend([progress] * (progress.stage == "repair" and progress.step == 0))
        if len(repairs) == 2:
            raise KeyboardInterrupt

    repairs, options = [], {"outputs": "classes", "callbacks": [interrupt]}
    with pytest.warns(UserWarning, match="interrupted"):
        small = densenas.shrink(classifier, blobs(500)[0], max_drop=0.05, **options)
    assert small.cost.params < 0.9 * small.dense_cost.params


def test_shrink_gives_up_no_quality_for_no_speed(classifier, monkeypatch):
    monkeypatch.setattr(latency.Stopwatch, "time", lambda *_: latency.Timing(0.99, 1))
    with pytest.warns(UserWarning, match="No cheaper network"):
        same = densenas.shrink(classifier, blobs(64)[0], max_drop=0.5, cost="latency")
    assert same.cost == same.dense_cost


def test_a_tasks_cross_entropy_tells_the_floor_that_outputs_are_classes(classifier, tmp_path):
    task = densenas.Task([blobs(300)], [blobs(100)], functional.cross_entropy)
    assert (
        densenas.export(classifier, blobs(1)[0], tmp_path / "a.onnx", int8=task).measure
        == "classes"
    )


def test_shrink_returns_the_original_if_nothing_may_be_lost(classifier):
    with pytest.warns(UserWarning, match="No cheaper network"):
        same = densenas.shrink(classifier, blobs(64)[0], max_drop=0)
    assert same.cost == same.dense_cost


@pytest.mark.parametrize("options", [{}, {"budget": "50%", "max_drop": 0.01}])
def test_shrink_needs_one_of_the_two(classifier, options):
    with pytest.raises(densenas.DenseNASError, match="either a budget"):
        densenas.shrink(classifier, blobs(8)[0], **options)


@given(st.floats(0.15, 0.9), st.floats(1.3, 3.5))
def test_the_search_ends_near_the_smallest_share_that_is_allowed(smallest, power):
    passed = [1.0]

    def attempt(share):
        used = (math.log(share) / math.log(smallest)) ** power
        passed.extend([share] * (used <= 1))
        return used

    search_cuts(attempt)
    assert smallest <= min(passed) <= smallest**0.85 * math.exp(2 * FINEST_CUT)


def test_it_times_on_the_threads_asked_for_and_never_ships_what_all_cores_run_slower(
    classifier, tmp_path, monkeypatch
):
    def compiled(runtime, graph, feed, target):
        threads.add(target.threads)
        return lambda: None

    threads, data = set(), blobs(200)[0]
    monkeypatch.setattr(OnnxRuntime, "compiled", compiled)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(Bench, "speed_up", lambda *_, **__: 1.2)
    monkeypatch.setattr(bench, "side_by_side", lambda *_: latency.Timing(1.1, 1))
    with pytest.warns(UserWarning, match="On all cores, int8 is slower"):
        found = densenas.export(
            classifier,
            data[:1],
            tmp_path / "a.onnx",
            int8=data,
            threads=2,
            outputs="classes",
            max_drop=0.1,
        )
    assert (found.precision, threads) == ("float32", {2, 3})
