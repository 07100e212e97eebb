"""Gated separable layers under dense connections."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from densenas import Junction

from .parts import Depth, Head, Reconstruction, Scale, Tail, Width, arguments, conv3x3

GATE_SLOPE = 4
"""Gives the sigmoid a slope of 1 at zero."""


def depthwise(channels: int) -> nn.Conv2d:
    """A 3×3 filter for each channel, which starts near the identity."""
    layer = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
    assert layer.bias is not None
    with torch.no_grad():
        layer.weight.mul_(0.3)[:, :, 1, 1] += 1
        layer.bias.zero_()
    return layer


class GatedLayer(nn.Module):
    """A value times the sigmoid of a gate, each a 1×1 junction and a depthwise 3×3.

    Halving one wider layer would compute the same, but makes ONNX Runtime change its layout.
    """

    def __init__(self, sources: Mapping[str, int], width: int) -> None:
        super().__init__()
        self.value, self.value_filter = Junction.conv2d(sources, width, 1), depthwise(width)
        self.gate, self.gate_filter = Junction.conv2d(sources, width, 1), depthwise(width)

    def forward(self, sources: Sequence[Tensor]) -> Tensor:
        value, gate = self.value_filter(self.value(sources)), self.gate_filter(self.gate(sources))
        return value * torch.sigmoid(GATE_SLOPE * gate)


class GatedBlock(nn.Module):
    """Each layer reads the residual stream and the earlier layers. A 3×3 adds it to the stream."""

    def __init__(self, channels: int, growth: int, layers: int) -> None:
        super().__init__()
        self.pairs = [(f"layer{n}", f"mix{n}") for n in range(1, layers + 1)]
        sources = {"input": channels}
        for name, mix in self.pairs:
            self.add_module(name, GatedLayer(sources, growth))
            self.add_module(mix, conv3x3(growth, channels))
            sources[name] = growth

    def forward(self, x: Tensor) -> Tensor:
        features: list[Tensor] = []
        for name, mix in self.pairs:
            features.append(getattr(self, name)([x, *features]))
            x = getattr(self, mix)(features[-1]) + x
        return x


class GatedNet(nn.Module):
    """Gated separable layers: searches what each value and each gate reads.

    Args:
        channels: the width of the residual stream.
        growth: the width of a gated layer.
        gain: the stream's scale. Detail is faint, and at 1 the gates start almost constant.
        tail_channels: the width of the `attention` tail.
    """

    presets = Path(__file__).with_name("gated.yaml")

    def __init__(
        self,
        scale: Scale = 2,
        blocks: Depth = 3,
        layers: Depth = 3,
        channels: Width = 32,
        growth: Width = 48,
        gain: Annotated[float, Field(gt=0, le=64)] = 4.0,
        tail: Tail = "subpixel",
        tail_channels: Width = 24,
    ) -> None:
        super().__init__()
        self.hyperparameters = arguments(locals())
        self.gain = gain
        self.head = Head(channels, centre_input=True)
        self.blocks = nn.ModuleList(GatedBlock(channels, growth, layers) for _ in range(blocks))
        self.tail = Reconstruction(channels, scale, tail, tail_channels, zero_start=True)

    def forward(self, image: Tensor) -> Tensor:
        # In PyTorch's default layout, the depthwise filters make the network twice as slow.
        x = self.head(image.contiguous(memory_format=torch.channels_last)) * self.gain
        for block in self.blocks:
            x = block(x)
        return self.tail(x * (1 / self.gain), image).contiguous()
