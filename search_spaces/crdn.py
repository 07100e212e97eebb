"""The network of "Cascaded Residual Densely Connected Network for Image Super-Resolution"."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from densenas import Junction

from .parts import DenseBlock, Depth, Head, Reconstruction, Scale, Tail, Width, arguments


class Cascade(nn.Module):
    """Units in a row. After each, a 1×1 link reads the input, the earlier links and that unit."""

    def __init__(self, kind: str, units: Sequence[nn.Module], width: int, searched: bool) -> None:
        super().__init__()
        self.pairs = [(f"{kind}{n}", f"link{n}") for n in range(1, len(units) + 1)]
        sources = {"input": width}
        for (name, link), unit in zip(self.pairs, units, strict=True):
            self.add_module(name, unit)
            self.add_module(
                link, Junction.conv2d({**sources, name: width}, width, 1, searched=searched)
            )
            sources[link] = width

    def forward(self, x: Tensor) -> Tensor:
        links = [x]
        for name, link in self.pairs:
            unit_output = getattr(self, name)(links[-1])
            links.append(torch.relu_(getattr(self, link)([*links, unit_output])))
        return links[-1]


class Chain(nn.Module):
    """Units in a row and one 1×1 over all their outputs: RDN, which has no cascade."""

    def __init__(self, units: Sequence[nn.Module], width: int) -> None:
        super().__init__()
        self.names = [f"rsdb{number}" for number in range(1, len(units) + 1)]
        for name, unit in zip(self.names, units, strict=True):
            self.add_module(name, unit)
        self.fusion = Junction.conv2d(dict.fromkeys(self.names, width), width, 1, searched=False)

    def forward(self, x: Tensor) -> Tensor:
        outputs = []
        for name in self.names:
            x = getattr(self, name)(x)
            outputs.append(x)
        return self.fusion(outputs)


class CRDN(nn.Module):
    """CRDN: searches both the layers of each RSDB and the cascade's links.

    Args:
        blocks: the number of CRSDBs.
        units: RSDBs in each CRSDB.
        growth: the width of an RSDB's layers.
        cascade: if false, the RSDBs form a plain chain, as in RDN.
        residual_scale: the factor on each RSDB's residual; 1 switches scaling off.
        tail_channels: the width of the `attention` tail.
        centre_input: subtract mid-grey first, which lets fewer ReLUs die at high rates.
        zero_start: start the last convolution at zero, and so from the bilinear enlargement.
    """

    presets = Path(__file__).with_name("crdn.yaml")
    search_layers = True
    search_links = True

    def __init__(
        self,
        scale: Scale = 2,
        blocks: Depth = 2,
        units: Depth = 4,
        layers: Depth = 8,
        channels: Width = 64,
        growth: Width = 32,
        cascade: bool = True,
        residual_scale: Annotated[float, Field(gt=0, le=1)] = 0.1,
        tail: Tail = "subpixel",
        tail_channels: Width = 24,
        centre_input: bool = False,
        zero_start: bool = False,
    ) -> None:
        super().__init__()
        self.hyperparameters = arguments(locals())

        def rsdbs(count: int) -> list[nn.Module]:
            return [
                DenseBlock(
                    channels,
                    growth,
                    layers,
                    residual_scale=residual_scale,
                    search_layers=self.search_layers,
                )
                for _ in range(count)
            ]

        self.head = Head(channels, centre_input)
        self.cascade: nn.Module
        if cascade:
            crsdbs = [
                Cascade("rsdb", rsdbs(units), channels, self.search_links) for _ in range(blocks)
            ]
            self.cascade = Cascade("crsdb", crsdbs, channels, self.search_links)
        else:
            self.cascade = Chain(rsdbs(blocks * units), channels)
        self.tail = Reconstruction(channels, scale, tail, tail_channels, zero_start)

    def forward(self, image: Tensor) -> Tensor:
        return self.tail(self.cascade(self.head(image)), image)


class RSDBSpace(CRDN):
    """CRDN: searches the layers of each RSDB."""

    search_links = False


class CascadeSpace(CRDN):
    """CRDN: searches the cascade's links."""

    search_layers = False
