"""The surroundings of a command: whom it tells what it does, and when it must stop."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from densenas.errors import Stopped

if TYPE_CHECKING:
    from densenas.training.progress import Progress


OUT_OF_TIME_FILE = "out-of-time"
"""Lies in a run that `--max-time` stopped, since torchrun turns every exit status into 1."""


class Session:
    """Tells nobody. The command line overrides `note`, `count` and `progress`."""

    def __init__(self, max_seconds: float = math.inf) -> None:
        self._deadline = time.monotonic() + max_seconds
        self.signal: int | None = None
        """The signal that asked for a stop, if one did."""
        self.run: Path | None = None
        """The run folder, once the command has opened one."""
        self.against = ""
        """Completes the name of a validation score that is not measured against the truth."""
        self.is_training = False
        """Whether a training began, on every rank, and has not returned."""
        self._can_save = False

    def note(self, *messages: str) -> None:
        """What the user should know. Empty messages are passed over."""

    def count(self, what: str, done: int, total: int) -> None:
        """How far a piece of work other than training has got."""

    def progress(self, progress: "Progress") -> None:
        """How far a training has got."""

    def close_bar(self) -> None:
        """The work that `count` or `progress` told of has ended, perhaps early."""

    def should_stop(self) -> bool:
        return self.signal is not None or time.monotonic() > self._deadline

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turns Ctrl-C and SIGTERM into `Stopped`."""
        before = {n: signal.signal(n, self._on_signal) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        except Exception:
            self.raise_if_signalled()
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def saving_first(self) -> Iterator[None]:
        """Within this a signal only asks, through `should_stop`, so that a training can save."""
        self._can_save = True
        try:
            yield
        finally:
            self._can_save = False

    def raise_if_signalled(self) -> None:
        """A signal to the process group also kills loaders' workers, which shows as an error."""
        if self.signal is not None:
            raise Stopped("Stopped.") from None

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        # Only a second Ctrl-C insists: schedulers and torchrun send SIGTERM more than once.
        insists = number == self.signal == signal.SIGINT
        self.signal = number
        if insists or not self._can_save:
            raise Stopped("Stopped.")
