"""The one searchable primitive."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.space.convolution import summed_convolution

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d
Layer = Conv | nn.Linear

SUM_FROM_VALUES = 200_000
"""From this size of a source, one convolution a source is quicker on a CPU."""


class Junction(nn.Module):
    """A convolution or linear layer over several named sources, each of them one connection.

    It computes `layer(steps(cat(sources, dim)))`, with each source's slice of the weight scaled
    by k·softmax(α) for k sources. So equal α is exactly the dense layer.

    Args:
        sources: the width in channels of each source, in the order in which they are passed.
        layer: an ungrouped convolution or a linear layer over all the sources' channels.
        steps: channel-wise layers between the concatenation and `layer`, such as a norm and a
            ReLU. A source's part of them counts in its cost and leaves with it.
        dim: the sources' channel axis. The default is 1, or the last for a linear layer.
        searched: if false, the junction has no α and keeps all its sources.

    >>> import torch, densenas
    >>> junction = densenas.Junction.conv2d({"input": 3, "layer1": 8}, 16)
    >>> junction([torch.rand(1, 3, 9, 9), torch.rand(1, 8, 9, 9)]).shape
    torch.Size([1, 16, 9, 9])
    """

    alpha: nn.Parameter | None
    copies_sources = False
    """Set where the network later changes a source in place, which would spoil backward."""
    probe: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]] | None = None
    """If set, it passes the sources through and gives α its gradient, in place of the weight."""
    architecture_parameters = ("alpha",)
    """The names of the parameters that training leaves to a search."""

    def __init__(
        self,
        sources: Mapping[str, int],
        layer: Layer,
        *,
        steps: Sequence[nn.Module] = (),
        dim: int | None = None,
        searched: bool = True,
    ) -> None:
        super().__init__()
        if not sources or min(sources.values()) < 1:
            raise DenseNASError("A junction needs at least one source, each with channels.")
        if getattr(layer, "groups", 1) != 1:
            raise DenseNASError("A junction cannot hold a grouped convolution.")
        self.sources = dict(sources)
        self.channels = sum(sources.values())
        flattens = isinstance(layer, nn.Linear) and len(steps) > 0
        each, rest = divmod(layer.weight.shape[1], self.channels)
        if rest or (each != 1 and not flattens):
            raise DenseNASError(
                f"The sources of a junction have {self.channels} channels, "
                f"but its layer takes {layer.weight.shape[1]}."
            )
        self.widths = [width * each for width in sources.values()]
        """How many of the layer's inputs each source fills."""
        self.dim = dim if dim is not None else -1 if isinstance(layer, nn.Linear) else 1
        self.steps = nn.Sequential(*steps)
        self.layer = layer
        alpha = layer.weight.new_empty(len(sources)).uniform_(-1e-3, 1e-3)
        self.register_parameter("alpha", nn.Parameter(alpha) if searched else None)

    @classmethod
    def conv2d(
        cls,
        sources: Mapping[str, int],
        out_channels: int,
        kernel_size: int = 3,
        *,
        searched: bool = True,
    ) -> Self:
        """A 2-D convolution that keeps the size of its input."""
        layer = nn.Conv2d(
            sum(sources.values()), out_channels, kernel_size, padding=kernel_size // 2
        )
        return cls(sources, layer, searched=searched)

    @property
    def searched(self) -> bool:
        return self.alpha is not None

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.layer.weight.shape[2:])

    @property
    def has_pointwise(self) -> bool:
        """Whether the kernel has a centre tap, and more than that."""
        return all(size % 2 for size in self.kernel) and any(size > 1 for size in self.kernel)

    def shares(self) -> dict[str, float]:
        """softmax(α) by source."""
        if self.alpha is None:
            return dict.fromkeys(self.sources, 1 / len(self.sources))
        return dict(zip(self.sources, self.alpha.softmax(0).tolist(), strict=True))

    def gated_weight(self) -> Tensor:
        """The layer's weight with the gates folded in."""
        weight = self.layer.weight
        if self.alpha is None:
            return weight
        # In half precision, equal shares would not give gates of exactly 1.
        precise = torch.promote_types(weight.dtype, torch.float32)
        gates = (len(self.sources) * self.alpha.softmax(0, precise)).to(weight.dtype)
        if len(set(self.widths)) == 1:  # the same in far fewer calls
            columns = gates.repeat_interleave(self.widths[0])
        else:
            columns = torch.cat([g.expand(n) for g, n in zip(gates, self.widths, strict=True)])
        return weight * columns.view(-1, *[1] * len(self.kernel))

    def gather(self, sources: Sequence[Tensor]) -> Tensor:
        """What the layer reads."""
        return self.steps(torch.cat(list(sources), self.dim))

    def forward(self, sources: Sequence[Tensor]) -> Tensor:
        layer, weight = self.layer, self.gated_weight()
        if self.copies_sources:
            sources = [source.clone() for source in sources]
        if self.alpha is not None and self.probe is not None:
            sources, weight = self.probe(self.alpha, sources), weight.detach()
        if self._sum_pays(sources[0]):
            return summed_convolution(sources, weight.split(self.widths, 1), layer.bias, layer)
        if isinstance(layer, nn.Linear):
            return nn.functional.linear(self.gather(sources), weight, layer.bias)
        return layer._conv_forward(self.gather(sources), weight, layer.bias)

    def extra_repr(self) -> str:
        return f"sources={self.sources}, searched={self.searched}"

    def _sum_pays(self, source: Tensor) -> bool:
        """True on a CPU once a concatenation would spill out of cache. A GPU prefers one call."""
        layer = self.layer
        if isinstance(layer, nn.Linear) or len(self.steps) or torch.compiler.is_compiling():
            return False
        plain = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        large = source.ndim == layer.weight.ndim and source.numel() >= SUM_FROM_VALUES
        return plain and large and source.is_cpu and not torch.is_autocast_enabled("cpu")


def searched_junctions(model: nn.Module) -> dict[str, Junction]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Junction) and module.searched
    }
