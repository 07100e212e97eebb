"""What only a GPU would show, with its rule imposed on the CPU."""

import torch
from PIL import Image
from torch import nn

import densenas
from densenas.cli.app import execute
from densenas.graph import trials
from densenas.tasks import loaders
from densenas.tasks.sr.enlarging.upscaling import upscale_path


class Hungry(nn.Upsample):
    def __init__(self, most):
        super().__init__(scale_factor=2)
        self.most = most

    def forward(self, x):
        if x.shape[-1] > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return super().forward(x)


def test_a_picture_that_exhausts_the_memory_is_named_and_the_rest_are_done(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, side in {"a.png": 99, "b.png": 9}.items():
        Image.new("RGB", (side, side)).save(folder / name)
    done = upscale_path(Hungry(50), 2, folder, tmp_path / "out")
    assert done.written == [tmp_path / "out" / "b.png"]
    assert "a.png is too large for the memory" in done.failed[folder / "a.png"]


def test_a_full_device_is_not_blamed_on_the_model(tmp_path, monkeypatch, capfd):
    Image.new("RGB", (9, 9)).save(source := tmp_path / "a.png")
    monkeypatch.setattr("densenas.cli.upscalers.Bicubic", lambda _: Hungry(0))
    assert execute(["upscale", str(source), "--out", f"{source}.png", "--model", "bicubic"]) == 1
    assert "Free some memory" in capfd.readouterr().err


def test_pictures_are_enlarged_without_tf32(tmp_path):
    seen, model = set(), Hungry(99)
    model.register_forward_hook(lambda m, x, y: seen.add((x[0].shape[-1], precision())))
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    upscale_path(model, 2, tmp_path / "a.png", tmp_path / "b.png")
    assert (9, "ieee") in seen and precision() == "tf32"


def precision():
    return torch.backends.cudnn.conv.fp32_precision


def test_a_loader_that_draws_on_the_gpu_gives_the_same_batch_again(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: generator.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: generator.set_state(state))

    class Augmenting:
        def __iter__(self):
            return (torch.rand(2, generator=generator) for _ in range(5))

    unbroken = loaders.stream(Augmenting(), seed=1)
    batches = [next(unbroken) for _ in range(4)]
    assert next(loaders.stream(Augmenting(), seed=1, start=3)).equal(batches[3])
    assert not batches[2].equal(batches[3])


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.rnn, self.out = nn.Embedding(6, 2), nn.GRU(2, 2), nn.Linear(4, 1)

    def forward(self, x):
        x = x + self.places(torch.arange(x.shape[1]))
        return self.out(torch.cat([x, self.rnn(x)[0]], -1))


def test_relax_tries_an_index_on_the_host_first(monkeypatch):
    """It tries lengths past the last position, which on CUDA would end the process's use of it."""
    caught, dispatch = [], trials._FirstOnTheCPU.__torch_dispatch__

    def watched(*args, **kwargs):
        try:
            return dispatch(*args, **kwargs)
        except IndexError as error:
            caught.append(error)
            raise

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(trials._FirstOnTheCPU, "__torch_dispatch__", watched)
    model, x = Positioned(), torch.rand(2, 6, 2)
    torch.testing.assert_close(densenas.relax(model, x)(x), model(x))
    assert caught


def test_second_order_keeps_recurrent_layers_from_cudnn():
    data, enabled = [(torch.rand(2, 6, 2), torch.rand(2, 6, 1))] * 4, []
    supernet = densenas.relax(Positioned(), data[0][0])
    supernet.rnn.register_forward_hook(lambda *_: enabled.append(torch.backends.cudnn.enabled))
    task = densenas.Task(data, data, nn.functional.mse_loss)
    densenas.search(supernet, task, steps=2, order=2, warmup=0, device="cpu")
    assert enabled.count(False) == 2 and torch.backends.cudnn.enabled
