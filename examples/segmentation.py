"""Search the nested skips of a UNet++ that tells discs from squares in noisy pictures.

python examples/segmentation.py
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

import densenas


def conv_block(channels: int, out_channels: int) -> nn.Module:
    conv = nn.Conv2d(channels, out_channels, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


class UNetPlusPlus(nn.Module):
    """Node (level, n) reads the earlier nodes of its level and one below (Zhou et al., 2018)."""

    def __init__(self, widths: tuple[int, ...] = (8, 12, 16, 24), classes: int = 3) -> None:
        super().__init__()
        self.depth = len(widths)
        self.nodes = nn.ModuleDict()
        for level, width in enumerate(widths):
            self.nodes[f"x{level}0"] = conv_block((1, *widths)[level], width)
            for n in range(1, self.depth - level):
                self.nodes[f"x{level}{n}"] = conv_block(n * width + widths[level + 1], width)
        self.classify = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels: list[list[Tensor]] = []
        for deepest in range(self.depth):
            x = self.nodes[f"x{deepest}0"](functional.max_pool2d(x, 2) if deepest else x)
            levels.append([x])
            for level in reversed(range(deepest)):
                below = functional.interpolate(levels[level + 1][-1], scale_factor=2.0)
                node = self.nodes[f"x{level}{len(levels[level])}"]
                levels[level].append(node(torch.cat([*levels[level], below], dim=1)))
        return self.classify(levels[0][-1])


def sample(side: int = 32) -> dict[str, Tensor]:
    places = torch.stack(torch.meshgrid(*[torch.arange(side)] * 2, indexing="ij"), dim=-1)
    mask = torch.zeros(side, side, dtype=torch.long)
    for label, norm in [(1, 2), (2, torch.inf)]:
        centre, radius = side * torch.rand(2), 4 + 3 * torch.rand(())
        mask[(places - centre).norm(p=norm, dim=-1) < radius] = label
    return {"image": (mask > 0)[None] + 0.3 * torch.randn(1, side, side), "mask": mask}


def overlap(output: Tensor, mask: Tensor) -> Tensor:
    """Intersection over union, on the shapes."""
    found = output.argmax(1)
    return ((found == mask) & (mask > 0)).sum() / ((found > 0) | (mask > 0)).sum()


def main(steps: int) -> None:
    torch.manual_seed(0)
    task = densenas.Task(
        DataLoader([sample() for _ in range(1024)], batch_size=16, shuffle=True),
        DataLoader([sample() for _ in range(64)], batch_size=64),
        functional.cross_entropy,
        inputs="image",
        targets="mask",
        metrics={"overlap": overlap},
        maximize="overlap",
    )
    supernet = densenas.relax(UNetPlusPlus(), task.example())
    dense = densenas.search(supernet, task, steps=steps, lr=1e-2, alpha_lr=0.005)
    small = densenas.derive(supernet, task, budget="50%", cost="multi-adds")
    tuned = densenas.retrain(small.model, task, steps=steps, lr=3e-3)
    for name, cost, outcome in [("Dense", small.dense_cost, dense), ("Derived", small.cost, tuned)]:
        print(f"{name}: {cost.multi_adds:,} MACs, overlap {outcome.metrics['overlap']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=400)
    main(parser.parse_args().steps)
