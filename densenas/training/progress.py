"""What a training tells its callbacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from densenas.errors import DenseNASError


@dataclass(frozen=True)
class Progress:
    """Passed to each callback as a search or a retraining goes on.

    >>> import densenas
    >>> def show(progress: densenas.Progress) -> None:
    ...     if progress.metrics:
    ...         print(progress.step, progress.metrics)
    >>> show(densenas.Progress("retrain", 50, 100, 0.3, {"accuracy": 0.9}))
    50 {'accuracy': 0.9}
    """

    stage: str
    step: int
    steps: int
    loss: float | None = None
    """The mean training loss since the last validation."""
    metrics: dict[str, float] | None = None
    """Set if this step was validated."""
    history: Sequence[dict[str, Any]] = ()
    """A record of each validation so far, those before a resume too."""


Callback = Callable[[Progress], None]


class TensorBoard:
    """A callback that logs the loss, the metrics and the shares. Needs `densenas[tensorboard]`.

    >>> import tempfile, densenas
    >>> log = densenas.TensorBoard(tempfile.mkdtemp())  # pass it as callbacks=[log]
    >>> log(densenas.Progress("retrain", 100, 100, 0.3, {"accuracy": 0.9}))
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise DenseNASError("This needs TensorBoard: pip install tensorboard") from None
        self._writer = SummaryWriter(folder)

    def __call__(self, progress: Progress) -> None:
        if progress.metrics is None:
            return
        scalars = {f"{progress.stage}/{name}": value for name, value in progress.metrics.items()}
        if progress.loss is not None:
            scalars[f"{progress.stage}/training_loss"] = progress.loss
        for record in progress.history[-1:]:
            for layer, shares in record.get("shares", {}).items():
                scalars |= {f"{layer}/{source}": share for source, share in shares.items()}
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, progress.step)
        self._writer.flush()
