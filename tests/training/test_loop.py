import copy
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import densenas
from densenas.darts.search import Search, SearchSettings
from densenas.errors import Diverged, Stopped
from densenas.training import loop
from densenas.training.hyperparameters import TrainSettings
from densenas.training.optimizers import STEP_NORM, Muon
from densenas.training.replay import surely_repeats
from densenas.training.retraining import Retraining
from densenas.training.tensor_files import load_checkpoint, save_checkpoint

from toys import Tabular, assert_same_state, small_asdcn, tabular_task, upscaling_task

SEARCH = SearchSettings(steps=30, order=2, optimizer="muon", alpha_lr=0.5, patience=0.2)


@pytest.mark.parametrize(
    ("kind", "settings"), [(Search, SEARCH), (Retraining, TrainSettings(steps=30, lr=0.3))]
)
def test_a_training_stopped_at_every_step_equals_an_unbroken_one(tmp_path, kind, settings):
    def fresh():
        torch.manual_seed(0)
        return kind(Tabular(), tabular_task(), settings, seed=3, device="cpu")

    whole = fresh()
    expected, outcome = whole.run(checkpoint=tmp_path / "whole"), None
    while outcome is None:
        broken, answers = fresh(), iter([False, True])
        torch.rand(5)
        try:
            outcome = broken.run((), tmp_path / "broken", answers.__next__)
        except Stopped:
            continue
    assert outcome == expected
    assert_same_state(broken.model.state_dict(), whole.model.state_dict())
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "whole").read_bytes()


def test_a_checkpoint_of_other_settings_is_refused(tmp_path):
    densenas.retrain(Tabular(), tabular_task(), steps=2, checkpoint=tmp_path / "c")
    with pytest.raises(densenas.DenseNASError, match=r"lr = 0\.001, not 0\.01"):
        densenas.retrain(Tabular(), tabular_task(), steps=2, lr=0.01, checkpoint=tmp_path / "c")


def test_a_setting_that_a_checkpoint_lacks_had_its_default(tmp_path):
    options = {"steps": 2, "checkpoint": tmp_path / "c"}
    densenas.retrain(Tabular(), tabular_task(), **options)
    state = load_checkpoint(tmp_path / "c")
    del state["settings"]["weight_decay"]
    save_checkpoint(tmp_path / "c", state)
    with pytest.raises(densenas.DenseNASError, match=r"weight_decay = 0\.0, not 0\.1"):
        densenas.retrain(Tabular(), tabular_task(), weight_decay=0.1, **options)
    assert densenas.retrain(Tabular(), tabular_task(), **options).steps == 2


def test_the_best_weights_are_kept_not_the_last():
    x = torch.ones(4, 1)
    task = densenas.Task([(x, 2 * x)], [(x, x)], nn.functional.mse_loss)
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    outcome = densenas.retrain(model, task, steps=100, lr=0.05, validations=100)
    assert outcome.history[-1]["metrics"]["loss"] > 0.5
    assert model.weight.item() == pytest.approx(1, abs=0.03)
    assert densenas.validate(model, task) == outcome.metrics


def test_a_loss_that_is_not_finite_stops_with_the_last_good_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", (0, 0))
    good, path = (torch.ones(2, 1), torch.ones(2, 1)), tmp_path / "checkpoint"
    batches = [good] * 5 + [(good[0] * math.nan, good[1])]
    task = densenas.Task(batches, [good], nn.functional.mse_loss)
    with pytest.raises(Diverged, match=r"(?s)became nan by step 6.*checkpoint, at step 5"):
        densenas.retrain(nn.Linear(1, 1), task, steps=100, checkpoint=path, device="cpu")
    assert load_checkpoint(path)["model"]["weight"].isfinite().all()


def test_the_rate_ramps_up_and_follows_a_cosine():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50, eta_min=1e-6)
    settings = TrainSettings(steps=50, lr=1e-4, final_lr=1e-6, lr_ramp=0.1)
    for step in range(50):
        assert settings.rate(step) == pytest.approx(
            schedule.get_last_lr()[0] * min(1, (step + 1) / 5)
        )
        optimizer.step()
        schedule.step()


def test_muon_agrees_with_pytorchs():
    shapes = [(6, 4, 3, 3), (20, 6), (6, 4, 3, 3), (6, 9), (20, 5), (20, 6)]
    ours = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    theirs = [nn.Parameter(torch.zeros(shape).flatten(1)) for shape in shapes]
    options = {"lr": 0.1, "momentum": 0.9}
    reference = torch.optim.Muon(theirs, **options, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    muon = Muon(ours, **options)
    for _ in range(3):
        for kernel, matrix in zip(ours, theirs, strict=True):
            kernel.grad = torch.randn_like(kernel)
            matrix.grad = kernel.grad.flatten(1).clone()
        muon.step()
        reference.step()
    for kernel, matrix in zip(ours, theirs, strict=True):
        # PyTorch's scales by the fan-in, and works in bfloat16.
        expected = matrix * STEP_NORM / (0.2 * max(matrix.shape) ** 0.5)
        assert (kernel.flatten(1) - expected).norm() < 0.03 * expected.norm()


def test_weight_decay_is_adamws_on_the_hidden_matrices():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))).double()
    theirs, x = copy.deepcopy(model), torch.randn(8, 2).double()
    task = densenas.Task([(x, x)], [(x, x)], nn.functional.mse_loss)
    settings = TrainSettings(steps=5, lr=0.1, weight_decay=0.5)
    ours = Retraining(model, task, settings, device="cpu")
    rest = [p for p in theirs.parameters() if p is not theirs[1].weight]
    groups = [{"params": [theirs[1].weight]}, {"params": rest, "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, settings.rate(0), weight_decay=0.5)
    for _ in range(3):
        ours.advance()
        adamw.zero_grad()
        nn.functional.mse_loss(theirs(x), x).backward()
        adamw.step()
    torch.testing.assert_close(model.state_dict(), theirs.state_dict())


def test_only_a_step_with_none_of_the_users_code_surely_repeats():
    class Annealed(densenas.SuperResolution):
        pass

    images, hooked = densenas.SuperResolution(), small_asdcn()
    hooked.head.register_forward_hook(lambda *_: None)
    assert surely_repeats(small_asdcn(), images)
    assert not surely_repeats(small_asdcn(), upscaling_task())
    assert not surely_repeats(small_asdcn(), Annealed())
    assert not surely_repeats(nn.Sequential(Tabular()), images)
    assert not surely_repeats(hooked, images)


def test_frozen_weights_stay_and_the_callers_random_state_too():
    model = small_asdcn()
    model.head.requires_grad_(False)
    task, head = upscaling_task(), copy.deepcopy(model.head.state_dict())
    state = torch.get_rng_state()
    densenas.search(model, task, steps=3, order=2, device="cpu")
    assert_same_state(model.head.state_dict(), head)
    assert torch.get_rng_state().equal(state)


def test_a_model_that_views_its_activations_trains():
    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).view(len(x), -1))

    data = [(torch.rand(4, 3, 4, 4), torch.rand(4, 1))]
    task = densenas.Task(data, data, nn.functional.mse_loss)
    history = densenas.retrain(Viewing(nn.Conv2d(3, 2, 3), nn.Linear(8, 1)), task, steps=20).history
    assert history[-1]["metrics"]["loss"] < history[0]["metrics"]["loss"]


def test_mixed_precision_follows_full_precision():
    def loss(precision):
        torch.manual_seed(0)
        options = {"steps": 6, "order": 2, "precision": precision, "device": "cpu"}
        return densenas.search(small_asdcn(), upscaling_task(), **options).metrics["loss"]

    assert 0 < abs(loss("bfloat16") / loss("full") - 1) < 0.02


def test_tensorboard_gets_the_metrics_and_shares(tmp_path):
    log = densenas.TensorBoard(tmp_path)
    outcome = densenas.search(Tabular(), tabular_task(), steps=4, validations=2, callbacks=[log])
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("last/first")] == [0, 2, 4]
    assert events.Scalars("search/accuracy")[-1].value == outcome.metrics["accuracy"]
