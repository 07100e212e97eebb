import pytest
import torch

import densenas
from densenas.training import devices
from densenas.training.devices import can_compile, pick_device


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have GPUs, on which kernels run or do not."""

    def pretend(cuda, mps, *, working):
        def ones(size, device):
            if device != "cpu" and not working:
                raise RuntimeError("CUDA error: no kernel image is available\nMore advice.")
            return torch.zeros(size)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
        monkeypatch.setattr(torch.mps, "device_count", lambda: mps)
        monkeypatch.setattr(torch, "ones", ones)

    return pretend


@pytest.mark.parametrize(
    ("cuda", "mps", "chosen"), [(2, 1, "cuda:0"), (0, 1, "mps"), (0, 0, "cpu")]
)
def test_the_device_is_chosen_automatically(machine, cuda, mps, chosen):
    machine(cuda, mps, working=True)
    assert str(pick_device()) == chosen
    with pytest.raises(densenas.DenseNASError, match="no device 'cuda:2'"):
        pick_device("cuda:2")


def test_a_gpu_that_torch_cannot_use_is_passed_over(machine):
    machine(1, 0, working=False)
    assert str(pick_device()) == "cpu"
    with pytest.raises(densenas.DenseNASError, match=r"cannot use 'cuda:0': .* no kernel image"):
        pick_device("cuda")


def test_compiling_needs_a_c_compiler(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    monkeypatch.setattr(devices.sysconfig, "get_path", lambda name: tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    (tmp_path / "Python.h").touch()
    assert not can_compile()
    (tmp_path / "gcc").touch(0o755)
    assert can_compile()
