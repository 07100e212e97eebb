"""What waits in a file comes back whole, and what cannot fit is refused before any work."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import densenas
from densenas.shrinking.calibration import memory
from densenas.shrinking.calibration.moments import Gram

from toys import assert_same_state


def mlp():
    return nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 4))


@pytest.mark.parametrize("kept", [1, 2000, 2**26])
def test_tensors_come_back_in_any_order(monkeypatch, kept):
    monkeypatch.setattr(memory, "KEPT_IN_MEMORY", kept)
    given = [torch.randn(3, 40, 7).mT, torch.zeros(0, 4), torch.randn(9, 2).half()[:, 0]]
    file, readers = memory.OffloadFile(), []
    for x in given * 2:
        readers.append(file.put(x))
        readers[0]().zero_()
    assert all(read().equal(x) for read, x in zip(readers[::-1], given[::-1] * 2, strict=True))


def test_the_file_changes_no_result(monkeypatch):
    model, data = mlp(), torch.randn(200, 16)
    in_memory = densenas.shrink(model, data, budget="90%").model.state_dict()
    monkeypatch.setattr(memory, "KEPT_IN_MEMORY", 1)
    assert_same_state(densenas.shrink(model, data, budget="90%").model.state_dict(), in_memory)


@pytest.mark.parametrize("limited_by", ["machine", "container"])
def test_a_model_that_cannot_fit_is_refused_before_it_runs(monkeypatch, tmp_path, limited_by):
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    if limited_by == "machine":
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=50_000))
    else:
        (limit := tmp_path / "memory.max").write_text("50000\n")
        monkeypatch.setattr(memory, "_CONTAINER_LIMIT", limit)
    (model := mlp()).register_forward_hook(lambda *_: pytest.fail("It ran."))
    with pytest.raises(densenas.DenseNASError, match=r"takes at least .* GB on cpu"):
        densenas.shrink(model, torch.randn(8, 16), budget="50%", device="cpu")
    with pytest.raises(densenas.DenseNASError, match=r"takes at least .* GB on cpu"):
        densenas.accelerate(model, torch.randn(8, 16), tmp_path / "a.onnx")


def test_samples_that_cannot_fit_are_refused_before_they_are_measured(monkeypatch):
    monkeypatch.setattr(memory, "_free_bytes", lambda _: 500_000)
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 3, 1))
    assert densenas.shrink(model, torch.rand(16, 3, 8, 8), budget="80%").cost.params < 115
    with pytest.raises(densenas.DenseNASError, match="smaller inputs"):
        densenas.shrink(model, torch.rand(16, 3, 128, 128), budget="80%")


@pytest.mark.parametrize("features", [1, 128, 129, 1100])
def test_a_product_that_is_held_in_bands_is_whole(features):
    rows, total = torch.randn(2, 40, features, dtype=torch.float64), Gram()
    for some in rows.split(25, 1):
        total.add(some)
    torch.testing.assert_close(total.result(), rows.mT @ rows)
