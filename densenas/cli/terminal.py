"""Results go to standard output; notes and progress to standard error. All of it is plain text."""

import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.table import Table
from rich.text import Text

from densenas.runs.session import Session
from densenas.text import amount

if TYPE_CHECKING:
    from densenas.training.progress import Progress

PLAIN_LINE_SECONDS = 30


def console(*, stderr: bool = False) -> Console:
    """Only the first of several ranks speaks."""
    quiet = os.environ.get("RANK", "0") != "0" and "MASTER_ADDR" in os.environ
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, quiet=quiet, width=None if stream.isatty() else 240)


def text(value: object, style: str = "") -> Text:
    """Neither markup nor control characters act."""
    shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(value))
    return Text("".join(shown), style)


def say(value: object = "", style: str = "", *, stderr: bool = False) -> None:
    console(stderr=stderr).print(text(value, style), soft_wrap=True)


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """The first `labels` columns are names, and the rest figures. None is an empty cell."""

    def cell(value: object) -> Text:
        if isinstance(value, float):
            return Text(f"{value:.3f}" if abs(value) >= 10 else f"{value:.4g}")
        return text(amount(value) if isinstance(value, int) else value or "")

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=False)
    for index, column in enumerate(columns):
        side: Any = "left" if index < labels else "right"
        table.add_column(text(column), justify=side, overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    console().print(table)


def show_json(document: Any) -> None:
    def plain(value: Any) -> Any:
        return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)

    print(json.dumps(document, indent=2, default=plain))


class TerminalSession(Session):
    """Bars with the time left on a terminal, and plain lines elsewhere."""

    def __init__(self, max_seconds: float = math.inf) -> None:
        super().__init__(max_seconds)
        self.status = 0
        """For a command that has a result, and yet must exit with a fault."""
        self._console = console(stderr=True)
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._bar: TaskID | None = None
        self._said: set[str] = set()
        self._began: tuple[float, int] | None = None
        self._last_line = 0.0

    def note(self, *messages: str) -> None:
        for message in (m for m in messages if m and m not in self._said):
            self._said.add(message)
            self._console.print(text(message), soft_wrap=True)

    def count(self, what: str, done: int, total: int) -> None:
        self._show(what, done, total, "", newsworthy=False)

    def progress(self, progress: "Progress") -> None:
        latest = progress.history[-1]["metrics"] if progress.history else {}
        scores = "  ".join(f"{name} {value:.4g}" for name, value in list(latest.items())[:2])
        figures = scores and f"validation{self.against and f'{self.against}:'} {scores}"
        news = progress.metrics is not None
        self._show(progress.stage.capitalize(), progress.step, progress.steps, figures, news)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bars.remove_task(self._bar)
            self._bars.stop()
        self._bar = self._began = None

    def _show(self, what: str, done: int, total: int, figures: str, newsworthy: bool) -> None:
        now = time.monotonic()
        if self._began is None:
            self._began, self._last_line = (now, done), now
        line = f"{what} {done}/{total}  {figures}".rstrip()
        if done >= total:
            self.close_bar()
            if newsworthy:
                self._console.print(text(line), soft_wrap=True)
        elif self._console.is_terminal:
            if self._bar is None:
                self._bars.start()
                self._bar = self._bars.add_task(what, completed=done, figures="")
            self._bars.update(
                self._bar, description=what, completed=done, total=total, figures=str(text(figures))
            )
        elif newsworthy or now - self._last_line > PLAIN_LINE_SECONDS:
            since, first = self._began
            if done > first:
                left = round((now - since) / (done - first) * (total - done))
                line += f"  {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
            self._console.print(text(line), soft_wrap=True)
            self._last_line = now


@contextmanager
def results_only() -> Iterator[None]:
    """Sends what users' models and native libraries print to standard error meanwhile."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)
