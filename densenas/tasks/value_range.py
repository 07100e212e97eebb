"""Networks that were trained on other values than a task's 0..1."""

from torch import Tensor, nn

ValueRange = tuple[float, float]
UNIT: ValueRange = (0.0, 1.0)


class InRange(nn.Module):
    """Takes and gives 0..1, around a `network` that takes and gives `low..high`."""

    def __init__(self, network: nn.Module, low: float, high: float) -> None:
        super().__init__()
        self.network, self.low, self.span = network, low, high - low

    def forward(self, x: Tensor) -> Tensor:
        return (self.network(x * self.span + self.low) - self.low) / self.span
