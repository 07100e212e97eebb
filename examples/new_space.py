"""A search space of your own: any module that uses junctions.

densenas run --space examples/new_space.py:Pyramid --set space.layers=6
"""

import torch
from torch import Tensor, nn

import densenas


class Pyramid(nn.Module):
    """Dense layers that grow narrower with depth."""

    def __init__(self, scale: int = 2, layers: int = 5, channels: int = 24) -> None:
        super().__init__()
        self.head = nn.Conv2d(3, channels, 3, padding=1)
        self.body = nn.ModuleDict()
        sources = {"head": channels}
        for number in range(1, layers + 1):
            width = max(channels - 2 * number, 4)
            self.body[f"layer{number}"] = densenas.Junction.conv2d(sources, width)
            sources[f"layer{number}"] = width
        self.tail = densenas.Junction.conv2d(sources, 3 * scale**2, searched=False)
        self.shuffle = nn.PixelShuffle(scale)
        self.enlarge = nn.Upsample(scale_factor=scale, mode="bilinear")

    def forward(self, image: Tensor) -> Tensor:
        features = [self.head(image - 0.5)]
        for layer in self.body.values():
            features.append(torch.relu(layer(features)))
        return self.shuffle(self.tail(features)) + self.enlarge(image)


if __name__ == "__main__":
    densenas.check_space(Pyramid, scale=3)
    print("Pyramid keeps the contract.")
