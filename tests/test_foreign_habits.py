"""Things that other people's models, losses and loaders do."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

import densenas
from densenas.deploy.folding import fold_scales
from densenas.errors import Stopped
from densenas.space import junction
from densenas.space.wiring import Wiring
from densenas.training import ranks
from densenas.training.hyperparameters import TrainSettings
from densenas.training.retraining import Retraining

from toys import assert_same_state, small_asdcn, upscaling_task


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
        self.mix, self.last = nn.Conv2d(4, 2, 3, padding=1), nn.Conv2d(2, 2, 1)
        self.norm = nn.BatchNorm2d(2)

    def forward(self, x):
        a, b = self.first(x), self.second(x)
        a += self.mix(torch.cat([a, b], 1))
        a = functional.dropout(self.norm(a), 0.1, self.training)
        return self.last(a + functional.relu(b, inplace=True)) * 0.5


def task(loss=functional.mse_loss):
    data = [(x, (x > 0).float()) for x in torch.randn(6, 4, 2, 6, 6)]
    return densenas.Task(data, data, loss)


def relaxed(model=None):
    return densenas.relax(model or Net(), torch.rand(1, 2, 6, 6))


def only(source):
    return densenas.Genotype({"mix": {"first": "cut", "second": "cut"} | {source: "full"}})


@pytest.mark.parametrize("sum_from", [0, 10**9])
def test_sources_that_are_overwritten_later_still_train(monkeypatch, sum_from):
    monkeypatch.setattr(junction, "SUM_FROM_VALUES", sum_from)
    model, x = Net().eval(), torch.rand(2, 2, 6, 6)
    supernet = relaxed(model)
    for network in (model, supernet):
        network(x).sum().backward()
    torch.testing.assert_close(supernet.mix.layer.weight.grad, model.mix.weight.grad)
    densenas.search(supernet, task(), steps=3, device="cpu")
    for source in ("first", "second"):
        densenas.extract(supernet, only(source))(x).sum().backward()


def test_a_loss_may_view_and_needs_no_autocast_care():
    def loss(output, target):
        assert output.dtype == torch.float32
        return functional.binary_cross_entropy(output.sigmoid().view(-1), target.view(-1))

    supernet, problem = relaxed(), task(loss)
    densenas.search(supernet, problem, steps=3, precision="bfloat16", device="cpu")
    assert densenas.derive(supernet, problem, budget=130).cost.params <= 130


def test_a_derived_model_survives_pickling():
    derived, file, x = (
        densenas.extract(relaxed(), only("first")),
        io.BytesIO(),
        torch.rand(9, 2, 5, 5),
    )
    torch.save(derived, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    torch.testing.assert_close(loaded.eval()(x), derived.eval()(x))
    assert not loaded.train()(x).equal(loaded(x))


def test_frozen_layers_stay_in_a_search_and_protected_ones_in_a_repair():
    model = Net()
    frozen = nn.ModuleList([model.norm, model.last]).requires_grad_(False)
    supernet, problem = relaxed(model), task()
    densenas.search(supernet, problem, steps=3, device="cpu")
    derived = densenas.derive(supernet, problem, threshold=1, protect=["norm", "last"]).model
    assert_same_state(nn.ModuleList([derived.norm, derived.last]).state_dict(), frozen.state_dict())


def test_a_relaxed_models_scales_fold_unless_the_weights_are_tied():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            return functional.linear(self.layer(x) * 0.1, self.layer.weight)

    derived = densenas.extract(relaxed(), only("first")).eval()
    for network, x in [
        (derived, torch.rand(1, 2, 4, 4)),
        (torch.fx.symbolic_trace(Tied()), torch.rand(1, 2)),
    ]:
        folded = fold_scales(copy.deepcopy(network))
        torch.testing.assert_close(folded(x), network(x))
        assert len(network.graph.nodes) - len(folded.graph.nodes) == (network is derived)


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = densenas.Junction({"large": 2, "one": 2, "twin": 2}, nn.Linear(6, 3))

    def forward(self, x):
        return self.mix([x[:, :2], x[:, 2:4], x[:, 4:]])


@pytest.mark.parametrize("size", [1, 1000])
def test_the_scale_of_a_source_does_not_sway_the_choice(size):
    model = Three()
    model.mix.layer.weight.data[:, :2] /= size
    data = [torch.cat([size * z, a, a], 1) for z, a in torch.randn(12, 2, 16, 2)]
    problem = densenas.Distillation(model, data, data)
    found = densenas.derive(model, problem, budget=15)
    assert found.genotype.junctions["mix"]["large"] == "full"
    assert densenas.validate(found.model, problem)["error"] < 0.02


@pytest.mark.parametrize("batch", [1, 8])
def test_a_loader_that_goes_class_by_class_is_measured_on_all_classes(batch):
    x = torch.randn(2000, 6)
    x[:1000, :2], x[1000:, 2:4], x[:, 4:] = 0, 0, 0.01 * x[:, 4:]
    model, loader = Three(), DataLoader(TensorDataset(x), batch_size=batch)
    found = densenas.derive(model, densenas.Distillation(model, loader, [x]), budget=15)
    assert found.genotype.junctions["mix"] == {"large": "full", "one": "full", "twin": "cut"}


def test_a_search_keeps_to_the_samplers_subset_and_resumes_without_rereading():
    read = []

    class Counted(TensorDataset):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    sampler = SubsetRandomSampler(range(60, 100))
    loader = DataLoader(Counted(torch.arange(100.0)), batch_size=4, sampler=sampler)
    batches = densenas.Task(loader, [torch.ones(1)], torch.sum).batches("weights", 0, start=1000)
    assert {len(batch[0]) for batch in itertools.islice(batches, 20)} == {4}
    assert len(read) < 120
    assert len(set(read)) == 30 and min(read) >= 60


def test_ranks_divide_batches_themselves_lists_too(monkeypatch):
    data = TensorDataset(torch.ones(4))
    loader = DataLoader(data, sampler=DistributedSampler(data, 2, 0))
    with pytest.raises(densenas.DenseNASError, match="DistributedSampler"):
        densenas.Task(loader, loader, torch.sum)
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    monkeypatch.setattr(ranks, "rank", lambda: 1)
    boxes = [torch.ones(n, 4) for n in (1, 4, 2, 3)]
    (images, own), factor = ranks.shard([torch.arange(4), boxes])
    assert (images.tolist(), [len(each) for each in own], factor) == ([1, 3], [4, 3], 1)


def test_second_order_goes_through_attention():
    attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    model = nn.Sequential(small_asdcn(), nn.Flatten(1, 2), attention)
    data = [(x, torch.zeros(2, 24, 8)) for x in torch.rand(4, 2, 3, 4, 4)]
    before = Wiring(model).shares()
    densenas.search(model, densenas.Task(data, data, functional.l1_loss), steps=2, order=2)
    assert Wiring(model).shares() != before


def test_a_channels_last_model_resumes_exactly(tmp_path):
    def loop():
        torch.manual_seed(0)
        model = small_asdcn().to(memory_format=torch.channels_last)
        return Retraining(model, upscaling_task(), TrainSettings(steps=8), device="cpu")

    with pytest.raises(Stopped):
        loop().run((), tmp_path / "checkpoint", iter([False] * 4 + [True]).__next__)
    assert loop().run((), tmp_path / "checkpoint") == loop().run()


def test_a_checkpoint_of_other_data_is_refused(tmp_path):
    densenas.retrain(Net(), task(), steps=2, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(densenas.DenseNASError, match="other data"):
        densenas.retrain(Net(), task(), steps=2, checkpoint=tmp_path / "checkpoint")
