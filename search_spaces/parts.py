"""What the two papers' networks have in common: dense blocks, tails and the size limits."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from densenas import Junction

Scale = Literal[2, 3, 4]
Depth = Annotated[int, Field(ge=1, le=32)]
Width = Annotated[int, Field(ge=1, le=512)]
Tail = Literal["subpixel", "attention"]


def arguments(local_variables: dict[str, Any]) -> dict[str, Any]:
    """As a space's `hyperparameters`, they let `densenas.save` write a file that opens alone."""
    return {k: v for k, v in local_variables.items() if k not in ("self", "__class__")}


def conv3x3(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


class DenseBlock(nn.Module):
    """3×3 layers that each read the input and all earlier layers, fused and added to the input."""

    def __init__(
        self,
        channels: int,
        growth: int,
        layers: int,
        *,
        residual_scale: float = 1.0,
        search_layers: bool = True,
        search_fusion: bool = False,
    ) -> None:
        super().__init__()
        self.residual_scale = residual_scale
        self.layer_names = [f"layer{number}" for number in range(1, layers + 1)]
        sources = {"input": channels}
        for name in self.layer_names:
            self.add_module(name, Junction.conv2d(sources, growth, searched=search_layers))
            sources[name] = growth
        self.fusion = Junction.conv2d(sources, channels, 1, searched=search_fusion)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for name in self.layer_names:
            features.append(torch.relu_(getattr(self, name)(features)))
        residual = self.fusion(features)
        return x + (residual if self.residual_scale == 1 else residual * self.residual_scale)


class Head(nn.Module):
    def __init__(self, channels: int, centre_input: bool) -> None:
        super().__init__()
        self.centre_input = centre_input
        self.conv = conv3x3(3, channels)

    def forward(self, image: Tensor) -> Tensor:
        return self.conv(image - 0.5 if self.centre_input else image)


class PixelAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.conv(x))


class Reconstruction(nn.Module):
    """Turns features into detail, and adds it to the bilinear enlargement of the image.

    `subpixel` is one convolution and a pixel shuffle. `attention` is ASDCN's upsampler, which
    works at the large size and so costs far more.
    """

    def __init__(self, channels: int, scale: int, tail: Tail, width: int, zero_start: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        if tail == "subpixel":
            last = conv3x3(channels, 3 * scale**2)
            layers += [last, nn.PixelShuffle(scale)]
        else:
            for factor in [2, 2] if scale == 4 else [scale]:
                layers += [nn.Upsample(scale_factor=factor), conv3x3(channels, width)]
                layers += [PixelAttention(width), nn.LeakyReLU(0.2)]
                layers += [conv3x3(width, width), nn.LeakyReLU(0.2)]
                channels = width
            last = conv3x3(width, 3)
            layers.append(last)
        if zero_start:
            for parameter in last.parameters():
                nn.init.zeros_(parameter)
        self.detail = nn.Sequential(*layers)
        self.enlarge = nn.Upsample(scale_factor=scale, mode="bilinear")

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        return self.detail(features) + self.enlarge(image)
