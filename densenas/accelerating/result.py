"""What `accelerate` and `export(int8=)` hand back."""

import io
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from densenas.shrinking.search.floor import Assessment
from densenas.text import counted


@dataclass(frozen=True)
class Candidate:
    """One ONNX graph, as it was timed and judged."""

    name: str
    speed_up: float
    bytes: int
    loss: Assessment
    is_confirmed: bool = False
    """Whether `loss` is of the samples that chose nothing."""
    precision: str = "float32"
    float_layers: tuple[str, ...] = ()
    """The layers of an int8 graph that stay in float."""
    macs: float = 1.0
    """As a share of the original's."""


@dataclass(frozen=True)
class Acceleration:
    """The file that was written, beside float32 and int8 alone. Print it.

    >>> import os, tempfile, torch, densenas
    >>> out, x = os.path.join(tempfile.mkdtemp(), "a.onnx"), torch.randn(64, 4)
    >>> found = densenas.export(torch.nn.Linear(4, 4), x[:1], out, int8=x, max_drop=0.5)
    >>> found.bytes == os.path.getsize(out), found.speed_up >= 1
    (True, True)
    """

    path: Path
    runtime: str
    measure: str
    """The kind of output, or the task's metric, in whose unit the drops are."""
    max_drop: float
    float_seconds: float
    threads: int
    best: Candidate
    candidates: tuple[Candidate, ...]
    """Float32 first, and then all that were tried."""
    int8: Candidate | None = None
    """The best with no pruning."""
    notes: tuple[str, ...] = ()
    model: nn.Module | None = field(default=None, repr=False)
    """The pruned module, if the file is of one."""

    speed_up = property(lambda self: self.best.speed_up)
    seconds = property(lambda self: self.float_seconds / self.best.speed_up)
    precision = property(lambda self: self.best.precision)
    drop = property(lambda self: self.best.loss.drop)
    fidelity = property(lambda self: self.best.loss.fidelity)
    bytes = property(lambda self: self.best.bytes)
    metrics = property(lambda self: self.best.loss.metrics)
    float_bytes = property(lambda self: self.candidates[0].bytes)
    float_metrics = property(lambda self: self.candidates[0].loss.metrics)

    def to_dict(self) -> dict[str, Any]:
        """Fit for JSON."""
        names = "runtime measure max_drop precision drop speed_up seconds float_seconds bytes"
        names += " threads float_bytes metrics float_metrics"
        return {name: getattr(self, name) for name in names.split()} | {
            "result": asdict(self.best),
            "int8": self.int8 and asdict(self.int8),
            "candidates": [asdict(candidate) for candidate in self.candidates],
            "notes": list(self.notes),
        }

    def plot(self, out: str | PathLike[str]) -> None:
        """Draws each candidate's speed against its loss, as .svg, .png or .pdf."""
        from densenas.viz.charts import speed_chart

        points = [(x.name, x.speed_up, x.loss.drop, x.loss.bound) for x in self.candidates]
        labels = f"Times as fast as float32 in {self.runtime}", f"Drop ({self.measure})"
        speed_chart(Path(out), points, self.candidates.index(self.best), self.max_drop, labels)

    def __str__(self) -> str:
        columns = ["ms", "Times as fast", "Drop", "At most", "MB", *self.float_metrics]
        table = Table(self.runtime, box=None, pad_edge=False)
        for column in columns:
            table.add_column(Text(column), justify="right")
        rows = {id(row): row for row in (self.candidates[0], self.int8, self.best) if row}
        for row in rows.values():
            cells = [f"{1000 * self.float_seconds / row.speed_up:.3g}", f"{row.speed_up:.2f}"]
            cells += [f"{row.loss.drop:.4f}", f"{row.loss.bound:.4f}", f"{row.bytes / 1e6:.3g}"]
            table.add_row(row.name, *cells, *(f"{x:.4g}" for x in row.loss.metrics.values()))
        Console(file=(text := io.StringIO()), width=200, color_system=None).print(table)
        speed = f"{self.speed_up:.2f} times as fast as float32 on {counted(self.threads, 'thread')}"
        wrote = f"Wrote {self.path}: {self.best.name}, {speed}."
        parts = text.getvalue(), wrote, self.fidelity, *self.notes
        return "\n".join(str(part) for part in parts if part)
