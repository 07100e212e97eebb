"""Any plan for any network gives the masked original, at the cost that was counted."""

import copy
import json
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import densenas
from densenas.graph.cost import count
from densenas.graph.layer import channel_rows
from densenas.shrinking.apply.masks import unrepaired, with_fits
from densenas.shrinking.apply.original import Original
from densenas.shrinking.cost.prices import mac_prices, parameter_prices, shape_of
from densenas.shrinking.moves.branches import DroppedBranch
from densenas.shrinking.moves.connections import Connections
from densenas.shrinking.moves.low_rank import LowRank
from densenas.shrinking.search.move import MoveOptions
from densenas.shrinking.search.plan import Plan

from blocks import BLOCKS, Stack
from toys import parameter_count


def subject_of(kinds):
    model = Stack(kinds).eval()
    return model, Original(model, (torch.randn(2, 3, 6, 6),), torch.device("cpu"), ())


def random_plan(network, rng, branches=0.2):
    plan = Plan.dense(network)
    for group in network.dependency_groups:
        plan.keep[rng.sample(list(group.units), rng.randrange(len(group.units)))] = False
    for name, layer in network.layers.items():
        if layer.can_cut:
            allowed = ["full", "cut", *["pointwise"] * layer.has_pointwise]
            states = [rng.choice(allowed) for _ in layer.sources]
            states[rng.randrange(len(states))] = rng.choice([s for s in allowed if s != "cut"])
            plan.make(layer, Connections(tuple(states)))
        shape = shape_of(plan, layer)
        if DroppedBranch.fits(layer, MoveOptions({}, int)) and rng.random() < branches:
            DroppedBranch.drop(plan, name)
        elif layer.is_replaceable and not shape.pointwise and rng.random() < 0.3:
            rank, split = rng.randint(1, shape.outputs), layer.may_split and rng.random() < 0.5
            plan.make(layer, LowRank(rank, split))
    return plan


def assert_is_the_masked_original(kinds, seed):
    torch.manual_seed(seed)
    model, original = subject_of(kinds)
    plan = random_plan(original.network, random.Random(seed))
    genotype, fits = original.genotype(plan), unrepaired(plan)
    small, masked = original.built(plan, genotype, fits), with_fits(model, plan, fits)
    stored = densenas.Genotype.from_dict(json.loads(json.dumps(genotype.to_dict())))
    again = densenas.extract(Stack(kinds), stored).eval()
    again.load_state_dict(small.state_dict())
    for x in (torch.randn(2, 3, 6, 6), torch.randn(3, 3, 5, 8)):
        for network in (small, again):
            torch.testing.assert_close(network(x), masked(x), atol=2e-4, rtol=1e-3)
    training = copy.deepcopy(small).train()
    training(x).sum().backward()
    assert type(training) is Stack

    counted = parameter_prices(original.network).total(plan)
    nothing_fell_away = plan.readers().keys() == Plan.dense(original.network).readers().keys()
    assert (
        parameter_count(small) == round(counted)
        if nothing_fell_away
        else parameter_count(small) <= counted + 1e-6
    )
    real = count(small, original.inputs).multi_adds
    assert real == round(mac_prices(original.network).total(plan))


@pytest.mark.parametrize("kind", BLOCKS)
def test_each_kind_of_block(kind):
    for seed in range(3):
        assert_is_the_masked_original([kind], seed)


@settings(max_examples=40)
@given(st.lists(st.sampled_from(BLOCKS), min_size=2, max_size=4), st.integers(0, 10**6))
def test_random_networks_with_random_genotypes(kinds, seed):
    assert_is_the_masked_original(kinds, seed)


@pytest.mark.parametrize("kind", BLOCKS)
def test_no_layer_but_the_last_is_pinned(kind):
    network = subject_of([kind])[1].network
    assert {name for name, own in network.layers.items() if not own.outputs.all()} == {"head"}


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=2, bias=False),
        lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (0, 2), groups=2, bias=False),
        lambda: nn.Conv3d(4, 4, 3, (1, 2, 1), 1, groups=4, bias=False),
        lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, bias=False, dilation=2),
    ],
)
def test_a_layer_is_its_matrix_times_its_features(layer):
    model = nn.Sequential(layer())
    x = torch.randn(2, 4, *[7] * (model[0].weight.ndim - 2))
    seen = Original(model, (x,), torch.device("cpu"), ()).network.layers["0"]
    output = model(x)
    expected = channel_rows(output, 1)
    matrix = seen.as_matrix(model[0].weight)
    rows = seen.features(x, torch.arange(len(expected)), output.shape) @ matrix.mT
    torch.testing.assert_close(rows.transpose(0, 1).flatten(1), expected)
    torch.testing.assert_close(seen.as_weight(matrix), model[0].weight)
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert 2 * seen.positions * matrix.numel() == counter.get_total_flops()
