"""How a task plugs into the commands: its settings, example, baseline, scoring and panels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from torch import nn

from densenas.errors import DenseNASError
from densenas.settings import Settings
from densenas.tasks.base import BaseTask
from densenas.tasks.value_range import UNIT, ValueRange

Counter = Callable[[str, int, int], None]
"""Takes the name of a piece of work, how much of it is done, and its total."""


@dataclass(frozen=True)
class Metric:
    """How a report writes one metric.

    >>> Metric("PSNR", "dB", ".2f").label
    'PSNR (dB)'
    """

    name: str
    unit: str = ""
    format: str = ".4g"
    higher_is_better: bool | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


@dataclass(frozen=True)
class Picture:
    """A PNG or SVG in a panel. The report also writes it beside the page, as `file`.

    >>> picture = Picture("errors.svg", "Errors by hour", b"<svg/>")
    """

    file: str
    caption: str
    content: bytes


@dataclass(frozen=True)
class Panel:
    """A task's own section of the report: rows of pictures, by heading. Its text is escaped.

    >>> panel = Panel("errors", "Where it errs", "Most of the error is at night.")
    """

    name: str
    title: str
    text: str
    rows: Mapping[str, Sequence[Picture]] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Written beside the page, and not shown in it."""
    colour_key: tuple[str, Sequence[str], str] | None = None
    """The text before a colour bar, its colours, and the text after it."""


class HeldOut(Protocol):
    folder: Path
    fingerprint: str
    notes: list[str]

    def score(self, model: nn.Module, trained_on: Collection[str] = ()) -> Any:
        """A dataclass: each metric, `notes`, and the names of the samples `seen` in training."""


class TaskPlugin(Settings):
    """A task as `--task file.py:name` takes it. Its fields are keys of the configuration.

    Only `build` is required.

    >>> import torch, densenas
    >>> class Denoising(densenas.TaskPlugin):
    ...     noise: float = 0.1
    ...     def build(self, original, progress):
    ...         data = [(x + self.noise * torch.randn(8, 4), x) for x in torch.randn(4, 8, 4)]
    ...         return densenas.Task(data, data, torch.nn.MSELoss())
    ...     def baselines(self):
    ...         return {"no denoising": torch.nn.Identity()}
    """

    metrics: ClassVar[dict[str, Metric]] = {}
    """By key, with the deciding one first."""
    metrics_note: ClassVar[str] = ""
    sample: ClassVar[str] = "sample"
    validates_on: ClassVar[str] = "samples"
    costs_are_for: ClassVar[str] = "a sample"
    perfect_score: ClassVar[float | None] = None
    """Set if validation is against the original network: what that scores against itself."""
    locations: ClassVar[tuple[str, ...]] = ()
    """The keys that say where data is. A run knows its data by content, so these may change."""
    retraining_keys: ClassVar[dict[str, str]] = {}
    """For a key, the key whose value, if set, replaces its own in retraining."""
    inherited_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that a model takes into later runs, or else it would unlearn something."""
    panel_files: ClassVar[str] = ""
    """A regular expression for the panels' files, by which those of an earlier report go."""

    def build(self, original: Callable[[], nn.Module], progress: Counter) -> BaseTask:
        """`original()` is the space's network with the run's `weights`, as for a teacher."""
        raise NotImplementedError

    @classmethod
    def inherited(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: settings[key] for key in cls.inherited_keys if key in settings}

    @classmethod
    def suited_to(cls, network: nn.Module) -> Self | None:
        """The settings that a network from elsewhere fits, if it is one for this task."""
        return None

    def title(self) -> str:
        return ""

    def has_teacher(self) -> bool:
        return self.perfect_score is not None

    def space_options(self) -> dict[str, Any]:
        """The fields that shape the network. A space gets those that it has arguments for."""
        return {}

    def examples(self) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
        """Arguments for tracing and for counting costs, if they are known without the data."""
        return None

    def value_range(self, trained: nn.Module, asked: ValueRange | None) -> tuple[ValueRange, str]:
        """Checks a network that came with weights. Gives the values that it takes, and a note."""
        return asked or UNIT, ""

    def shows_private_samples(self) -> bool:
        """Whether `panels` would. A report then gives it the task only with `--crops`."""
        return False

    def for_scoring(self) -> Self:
        """Without what only training needs, so that a report builds the task quickly."""
        return self

    def baselines(self) -> dict[str, nn.Module]:
        """Simple methods that a model should beat, by name. Charts show the first."""
        return {}

    def test_set(self, folder: Path, progress: Counter) -> HeldOut:
        raise DenseNASError(f"This task brings its own data, and cannot score {folder}. Drop it.")

    def panels(
        self, model: nn.Module, task: BaseTask | None, tests: Sequence[HeldOut]
    ) -> list[Panel]:
        """`task` is None if its data has gone, or is not to be shown."""
        return []
