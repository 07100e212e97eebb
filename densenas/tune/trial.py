"""What is known of one trial."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Trial:
    number: int
    values: dict[str, Any]
    """Of the keys that the study varies."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    params: int | None = None
    """Of the derived network."""
    quality: float | None = None
    """The task's metric on the validation samples: for a pruned trial, when it was pruned."""
    checks: dict[str, float] = field(default_factory=dict)
    """The quality at each point where it could have been pruned."""
    reason: str | None = None
    """Why it was pruned, or failed."""

    @property
    def scores(self) -> tuple[float, int]:
        """The quality and the size, which every complete trial has."""
        assert self.quality is not None and self.params is not None
        return self.quality, self.params
