"""Searches in float64, alone or under torchrun, and saves what each rank ends with."""

import os
import sys

import torch

import densenas
from densenas.training import ranks

from toys import small_asdcn, upscaling_task


def searched(order):
    # Ranks start apart, and five samples do not divide between two.
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model, task = small_asdcn().double(), upscaling_task(torch.float64, batch=5)
    densenas.search(model, task, steps=8, order=order, lr=0.02, device="cpu")
    return model.state_dict()


if __name__ == "__main__":
    torch.save([searched(1), searched(2)], f"{sys.argv[1]}/{ranks.rank()}.pt")
