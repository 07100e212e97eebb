import pytest
import torch
from torch import nn

import densenas
from densenas.graph.cost import Cost, count

from toys import parameter_count

ATTENTION = 4 * 5 * 8 * 8 + 2 * 5 * 5 * 8
"""Four projections and two products, for 5 tokens of width 8."""


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = densenas.Junction({"a": 8, "b": 8}, nn.Linear(16, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.block(self.mix([x, x]))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_attention_s_products_are_counted(device):
    model, example = Attending(), (torch.zeros(1, 5, 8, device=device),)
    expected = Cost(parameter_count(model), 5 * 16 * 8 + ATTENTION + 2 * 5 * 8 * 16)
    assert count(model, example) == expected


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_recurrent_layers_are_counted(kind, gates, device):
    assert count(kind(3, 4), torch.zeros(5, 1, 3, device=device)).multi_adds == 5 * gates * 4 * 7


def test_a_model_that_reads_values_is_counted_on_zeros():
    class Reading(nn.Linear):
        def forward(self, x):
            return super().forward(x) * x.sum().item()

    assert count(Reading(3, 2), torch.empty(4, 3, device="meta")) == Cost(8, 24)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_each_token_counts_for_the_experts_that_it_meets(experts, device):
    transformers = pytest.importorskip("transformers")

    def multi_adds(width):
        sizes = {"hidden_size": 16, "intermediate_size": width, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
        config = transformers.MixtralConfig(**sizes, **heads, experts_implementation=experts)
        ids = torch.zeros(1, 5, dtype=torch.long, device=device)
        return count(transformers.MixtralModel(config), ids).multi_adds

    assert multi_adds(64) - multi_adds(32) == 5 * 2 * 3 * 16 * 32


def test_a_bilinear_layer_is_counted():
    assert count(nn.Bilinear(3, 4, 5), (torch.ones(2, 3), torch.ones(2, 4))).multi_adds == 2 * 60


def test_a_layer_may_read_learned_queries():
    class Queried(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries, self.layer = nn.Parameter(torch.ones(3)), nn.Linear(3, 2)

        def forward(self, x):
            return x + self.layer(self.queries.expand(len(x), -1))

    assert count(model := Queried(), torch.ones(4, 2)).multi_adds == 24
    assert model.queries.requires_grad
