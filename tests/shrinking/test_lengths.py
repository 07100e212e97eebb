import pytest
import torch
from torch import nn

from densenas.shrinking.calibration.samples import CalibrationSet


class Pooled(nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return (super().forward(input_ids) * attention_mask[..., None]).sum(1)


def texts(batches):
    return sorted(
        tuple(ids[mask > 0].tolist()) for x in batches for ids, mask in zip(*x, strict=True)
    )


@pytest.mark.parametrize("side", ["right", "left"])
def test_texts_stay_whole_and_only_padding_on_the_right_is_redone(side):
    given = []
    for longest in range(10, 26):
        mask = (torch.arange(longest) < torch.randint(4, longest + 1, (4, 1))).long()
        mask = mask if side == "right" else mask.flip(1)
        given.append((torch.randint(1, 100, mask.shape) * mask, mask))
    data = [{"input_ids": ids, "attention_mask": mask} for ids, mask in given]
    drawn = CalibrationSet(Pooled(100, 4), data, 64)
    batches = drawn.batched(drawn.rows, 16)
    assert texts(batches) == texts(given)
    assert len(batches) == (4 if side == "right" else 16)
    assert all(mask[:, 0 if side == "right" else -1].all() for _, mask in batches)
