"""A move is one class: this file adds one, and nothing else knows of it."""

import json
import shutil
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import densenas
from densenas.cli.app import execute
from densenas.shrinking.config import Rule
from densenas.shrinking.search.move import MOVES, Move, Offer


@pytest.fixture
def toy_move():
    @dataclass(frozen=True)
    class MiddleRow(Move):
        """A 3×3 kernel keeps only its middle row."""

        name = "row"

        @classmethod
        def fits(cls, plan, layer):
            return layer.is_replaceable and layer.kernel == (3, 3) and not plan.form(layer)

        @classmethod
        def offers(cls, search):
            for layer in filter(partial(cls.fits, search.plan), search.open_layers()):
                outer = layer.feature_numbers[[0, 1, 2, 6, 7, 8]].reshape(1, -1)
                saving, factor = search.reshaped(layer, search.shapes[layer].but(cls()))
                loss = factor * search.surgeons[layer].losses(outer)[0]
                yield Offer(loss, saving, [layer], partial(search.plan.make, layer, cls()))

        @classmethod
        def exhaust(cls, plan, prices, options):
            for layer in filter(partial(cls.fits, plan), plan.live_layers()):
                plan.make(layer, cls())

        @classmethod
        def kernels(cls, layer, whole):
            return {"row": whole._replace(size=(1, 3))} if layer.kernel == (3, 3) else {}

        def price(self, kernels, shape, before):
            return kernels["row"](shape.full, shape.outputs)

        def masked(self, weight):
            return weight * torch.tensor([[0.0], [1], [0]])

        def replacement(self, module):
            row = nn.Conv2d(module.in_channels, module.out_channels, (1, 3), padding=(0, 1))
            row.load_state_dict({"weight": module.weight[:, :, 1:2], "bias": module.bias})
            return row

    yield
    del MOVES["row"]


def network():
    first, second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
    second.weight.data[:, :, ::2] = 0
    return nn.Sequential(first, nn.Tanh(), second)


@pytest.mark.parametrize("moves", [{}, {"moves": "row"}], ids=["among all", "alone"])
def test_it_is_chosen_priced_repaired_and_saved(toy_move, moves, tmp_path):
    model, x = network(), torch.randn(64, 3, 48, 48)
    found = densenas.shrink(model, x, budget=224 + 200, **moves)
    assert [layer.moves for layer in found.layers] == [(), ("row",)]
    assert (found.model[2].kernel_size, found.cost.params) == ((1, 3), 424)
    torch.testing.assert_close(found.model(x), model(x), atol=1e-2, rtol=0)
    densenas.save(found.model, tmp_path / "small.safetensors")
    assert densenas.load(tmp_path / "small.safetensors", into=network())(x).equal(found.model(x))


def test_folders_keep_their_names(toy_move):
    assert Rule(budget="60%").name == "budget-60pct"
    assert Rule(budget="60%", moves="rank,width").name == "budget-60pct-7deeb6ec"
    assert Rule(budget="60%", moves="connection,width,heads,branch,rank").name != "budget-60pct"


@pytest.mark.parametrize(("run", "rule"), [("run", "budget-60pct"), ("threshold", "threshold-0.5")])
def test_stored_runs_still_open_and_are_finished(toy_move, run, rule, tmp_path, capfd):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-2", tmp_path / "old")
    stored = json.loads((folder / run / rule / "result.json").read_text())
    with chdir(folder):
        assert execute(["run", "--run", run, "--json"]) == 0
    derived = json.loads(capfd.readouterr().out)["derived"]
    assert (derived["name"], derived["metrics"]) == (rule, stored["metrics"])
