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
