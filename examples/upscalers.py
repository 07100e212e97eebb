"""Two published super-resolution networks as ordinary modules, written from their papers."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv(channels: int, out_channels: int, kernel: int = 3) -> nn.Conv2d:
    return nn.Conv2d(channels, out_channels, kernel, padding=kernel // 2)


def leaky(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, 0.2)


class FiveLayers(nn.Module):
    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        for n in range(5):
            self.add_module(
                f"conv{n + 1}", conv(channels + n * growth, growth if n < 4 else channels)
            )

    def forward(self, x: Tensor) -> Tensor:
        *growing, last = self.children()
        features = [x]
        for layer in growing:
            features.append(leaky(layer(torch.cat(features, 1))))
        return x + 0.2 * last(torch.cat(features, 1))


class RRDB(nn.Module):
    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = (FiveLayers(channels, growth) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.2 * self.rdb3(self.rdb2(self.rdb1(x)))


class RRDBNet(nn.Module):
    """ESRGAN's generator (Wang et al., 2018) in Real-ESRGAN's shape: ×2 is ×4 of an unshuffle."""

    def __init__(self, scale: int = 2, blocks: int = 23, channels: int = 64, growth: int = 32):
        super().__init__()
        self.unshuffle = 4 // scale
        self.conv_first = conv(3 * self.unshuffle**2, channels)
        self.body = nn.Sequential(*(RRDB(channels, growth) for _ in range(blocks)))
        self.conv_body, self.conv_up1, self.conv_up2, self.conv_hr = (
            conv(channels, channels) for _ in range(4)
        )
        self.conv_last = conv(channels, 3)

    def forward(self, image: Tensor) -> Tensor:
        x = self.conv_first(functional.pixel_unshuffle(image, self.unshuffle))
        x = x + self.conv_body(self.body(x))
        for layer in (self.conv_up1, self.conv_up2):
            x = leaky(layer(functional.interpolate(x, scale_factor=2.0)))
        return self.conv_last(leaky(self.conv_hr(x)))


class RDB(nn.Module):
    def __init__(self, channels: int, growth: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(conv(channels + n * growth, growth) for n in range(layers))
        self.fusion = conv(channels + layers * growth, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = x
        for layer in self.layers:
            features = torch.cat([features, layer(features).relu()], 1)
        return x + self.fusion(features)


class RDN(nn.Module):
    """The residual dense network (Zhang et al., 2018)."""

    def __init__(
        self,
        scale: int = 2,
        blocks: int = 16,
        layers: int = 8,
        channels: int = 64,
        growth: int = 64,
    ) -> None:
        super().__init__()
        self.first, self.second = conv(3, channels), conv(channels, channels)
        self.blocks = nn.ModuleList(RDB(channels, growth, layers) for _ in range(blocks))
        self.fusion = nn.Sequential(conv(blocks * channels, channels, 1), conv(channels, channels))
        self.tail = nn.Sequential(
            conv(channels, channels * scale**2), nn.PixelShuffle(scale), conv(channels, 3)
        )

    def forward(self, image: Tensor) -> Tensor:
        shallow = self.first(image)
        x, outputs = self.second(shallow), []
        for block in self.blocks:
            x = block(x)
            outputs.append(x)
        return self.tail(shallow + self.fusion(torch.cat(outputs, 1)))
