"""The network of "Automatic Search Dense Connection Module for Super-Resolution"."""

from pathlib import Path

from torch import Tensor, nn

from densenas import Junction

from .parts import DenseBlock, Depth, Head, Reconstruction, Scale, Tail, Width, arguments, conv3x3


class ASDCN(nn.Module):
    """ASDCN: searches the layers of each dense block.

    Args:
        channels: the width of every layer before the tail.
        tail_channels: the width of the `attention` tail.
        search_fusion: also search what each block's 1×1 fusion reads.
        centre_input: subtract mid-grey first, which lets fewer ReLUs die at high rates.
        zero_start: start the last convolution at zero, and so from the bilinear enlargement.
    """

    presets = Path(__file__).with_name("asdcn.yaml")

    def __init__(
        self,
        scale: Scale = 2,
        blocks: Depth = 10,
        layers: Depth = 6,
        channels: Width = 16,
        tail: Tail = "attention",
        tail_channels: Width = 24,
        search_fusion: bool = False,
        centre_input: bool = False,
        zero_start: bool = False,
    ) -> None:
        super().__init__()
        self.hyperparameters = arguments(locals())
        self.head = Head(channels, centre_input)
        self.blocks = nn.ModuleList(
            DenseBlock(channels, channels, layers, search_fusion=search_fusion)
            for _ in range(blocks)
        )
        outputs = {f"blocks.{index}": channels for index in range(blocks)}
        self.fusion = Junction.conv2d(outputs, channels, 1, searched=False)
        # The sub-pixel tail begins with a 3×3 of its own.
        self.body = conv3x3(channels, channels) if tail == "attention" else nn.Sequential()
        self.tail = Reconstruction(channels, scale, tail, tail_channels, zero_start)

    def forward(self, image: Tensor) -> Tensor:
        x = self.head(image)
        outputs = []
        for block in self.blocks:
            x = block(x)
            outputs.append(x)
        return self.tail(self.body(self.fusion(outputs)), image)
