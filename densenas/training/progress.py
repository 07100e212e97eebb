"""What a training tells its callbacks."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import rich.progress
from rich.console import Console

from densenas.errors import DenseNASError


@dataclass(frozen=True)
class Progress:
    """Passed to each callback as a stage of the work goes on.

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


class ProgressBar:
    """A callback that draws a bar for each stage on standard error, with the latest scores.

    >>> import densenas
    >>> bar = densenas.ProgressBar()  # pass it as callbacks=[bar]
    >>> bar(densenas.Progress("retrain", 100, 100, 0.3, {"accuracy": 0.9}))
    """

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self._bar: rich.progress.Progress | None = None
        self._last = Progress("", 0, 0)
        self._scores: dict[str, float] = {}

    def __call__(self, progress: Progress) -> None:
        if self._bar and (progress.stage != self._last.stage or progress.step < self._last.step):
            self.close()
        if self._bar is None:
            self._bar, self._scores, self._drawn_at = self._new_bar(progress), {}, -math.inf
        self._last = progress
        self._scores = progress.metrics or self._scores
        scores = self._scores or ({} if progress.loss is None else {"loss": progress.loss})
        text = "  ".join(f"{name} {value:.4g}" for name, value in scores.items())
        self._bar.update(
            self._bar.task_ids[0], completed=progress.step, total=progress.steps, scores=text
        )
        if progress.step >= progress.steps:
            self.close()
        elif time.monotonic() > self._drawn_at + 0.1:
            self._bar.refresh()
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        """Ends the present bar. Its last step, or the next stage, does so by itself."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _new_bar(self, progress: Progress) -> rich.progress.Progress:
        # With no thread, redirection or hidden cursor, an error leaves the terminal as it was.
        bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
            rich.progress.TextColumn("{task.fields[scores]}", markup=False),
            console=self._console,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task(progress.stage, total=progress.steps, completed=progress.step, scores="")
        bar.start()
        self._console.show_cursor(True)
        return bar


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
