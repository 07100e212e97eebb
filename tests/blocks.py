"""Blocks with every kind of layer that shrinking follows. Each maps (N, C, H, W) to the same."""

import torch
from torch import nn
from torch.nn import functional


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


class FrozenNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.register_buffer("scale", torch.rand(channels) + 0.5)
        self.register_buffer("mean", torch.randn(channels) / 4)

    def forward(self, x):
        return (x - self.mean[None, :, None, None]) * self.scale.reshape(1, -1, 1, 1)


class Residual(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.first, self.norm = conv(c, 10, bias=False), nn.BatchNorm2d(10)
        self.second, self.last_norm = conv(10, c, bias=False), nn.BatchNorm2d(c)

    def forward(self, x):
        y = self.last_norm(self.second(self.norm(self.first(x)).relu_()))
        y += x
        return y.relu()


class Dense(nn.Module):
    """Each layer has a concatenation and a norm of its own."""

    def __init__(self, c):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(norm(c + 4 * n), nn.ReLU(), conv(c + 4 * n, 4))
            for n, norm in enumerate([nn.BatchNorm2d, FrozenNorm, nn.BatchNorm2d])
        )
        self.fuse = conv(c + 12, c, 1)

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return self.fuse(torch.cat(features, dim=1))


class Growing(nn.Module):
    """One concatenation grows, so that several layers read each."""

    def __init__(self, c):
        super().__init__()
        self.layers = nn.ModuleList(conv(c + 3 * n, 3) for n in range(3))
        self.fuse = conv(c + 9, c)

    def forward(self, x):
        for layer in self.layers:
            x = torch.cat([x, layer(x).tanh()], 1)
        return self.fuse(x)


class Distilling(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.kept, self.passed = 3, 9
        self.first, self.second, self.third = conv(c, 12), conv(9, 12), conv(9, 8)
        self.fuse = conv(12, c, 1)

    def forward(self, x):
        a, rest = torch.split(self.first(x), (self.kept, self.passed), dim=1)
        b, rest = self.second(rest).split([self.kept, self.passed], 1)
        last = self.third(rest)
        return x + self.fuse(torch.cat([b, last[:, :2], a, last.narrow(1, 4, 4)], 1))


class Inverted(nn.Module):
    """Depthwise, with squeeze-and-excitation."""

    def __init__(self, c):
        super().__init__()
        self.expand, self.depthwise = conv(c, 6, 1), conv(6, 12, groups=6)
        self.squeeze, self.excite = nn.Linear(12, 4), nn.Linear(4, 12)
        self.act, self.project = nn.PReLU(12), conv(12, c, 1)

    def forward(self, x):
        y = self.act(self.depthwise(functional.silu(self.expand(x))))
        n, c, _, _ = y.shape
        gate = self.excite(self.squeeze(y.mean((2, 3))).relu()).sigmoid()
        return self.project(y * gate.view(n, c, 1, 1))


class Grouped(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.layers = nn.Sequential(
            *(conv(c, 12, 1), conv(12, 8, groups=2), nn.ReLU(), conv(8, 12, 1)),
            *(
                conv(12, 12, groups=4),
                nn.GELU(),
                conv(12, 12, 1),
                nn.GroupNorm(4, 12),
                conv(12, c, 1),
            ),
        )

    def forward(self, x):
        return self.layers(x)


class Shuffling(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.into, self.branch, self.out = conv(c, 12, 1), conv(6, 6), conv(12, c, 1)

    def forward(self, x):
        left, right = self.into(x).chunk(2, dim=1)
        y = torch.cat([left, self.branch(right).relu()], 1)
        n, c, h, w = y.shape
        return self.out(y.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w))


class Resampling(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.up, self.down = conv(c, 16), conv(4, 6, stride=2)
        self.back = nn.ConvTranspose2d(6, 4, 3, 2, 1, groups=2)
        self.out = conv(32, c, 1)

    def forward(self, x):
        large = functional.pixel_shuffle(self.up(x), 2).relu()
        again = self.back(self.down(large).relu(), output_size=large.shape[2:])
        return self.out(functional.pixel_unshuffle(torch.cat([large, again], 1), 2))


class FusedAttention(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.num_heads, self.head_dim = 3, 4
        self.qkv, self.proj = nn.Linear(c, 36), nn.Linear(12, c)

    def forward(self, x):
        tokens = x.flatten(2).mT
        n, length, _ = tokens.shape
        qkv = self.qkv(tokens).reshape(n, length, 3, self.num_heads, self.head_dim)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = ((q @ k.transpose(-2, -1)) / 2).softmax(-1) @ v
        return x + self.proj(mixed.transpose(1, 2).reshape(n, length, 12)).mT.reshape(x.shape)


class SharedKeys(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(c, 24), nn.Linear(c, 12), nn.Linear(c, 12)
        self.out = nn.Linear(24, c, bias=False)

    def forward(self, x):
        tokens = x.flatten(2).mT
        q, k, v = (
            layer(tokens).unflatten(-1, (-1, 4)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        k, v = k.repeat_interleave(2, dim=1), v.repeat_interleave(2, dim=1)
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return (tokens + self.out(mixed)).mT.reshape_as(x)


class GatedMLP(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.both, self.down = nn.Linear(c, 16), nn.Linear(8, c)
        self.gain = nn.Parameter(torch.rand(c))

    def forward(self, x):
        tokens = x.permute(0, 2, 3, 1)
        gate, up = self.both(tokens).chunk(2, -1)
        return (tokens + self.gain * self.down(functional.silu(gate) * up)).permute(0, 3, 1, 2)


class Twice(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.into, self.again, self.out = conv(c, 6), conv(6, 6), conv(6, c)

    def forward(self, x):
        return self.out(self.again(self.again(self.into(x)).tanh()).tanh())


class OtherDimensions(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.line, self.volume = nn.Conv1d(c, 6, 4, padding="same"), nn.Conv3d(6, 5, 3, padding=1)
        self.norm, self.out = nn.InstanceNorm3d(5, affine=True), nn.ConvTranspose3d(5, c, 1)

    def forward(self, x):
        y = self.line(x.flatten(2)).unflatten(2, x.shape[2:]).unsqueeze(2)
        return self.out(self.norm(self.volume(y)).relu()).squeeze(2)


BLOCKS = [
    *(Residual, Dense, Growing, Distilling, Inverted, Grouped, Shuffling, Resampling),
    *(FusedAttention, SharedKeys, GatedMLP, Twice, OtherDimensions),
]


class Stack(nn.Module):
    def __init__(self, kinds, width=8):
        super().__init__()
        self.stem = conv(3, width)
        self.blocks = nn.Sequential(*(kind(width) for kind in kinds))
        self.head = conv(width, 2, 1)
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.running_mean.normal_(std=0.2)
                nn.init.uniform_(norm.weight, 0.5, 1.5)

    def features(self, x):
        return self.blocks(self.stem(x))

    def forward(self, x):
        return self.head(self.features(x))


def pictures(batches=4, size=6):
    return list(torch.randn(batches, 8, 3, size, size))
