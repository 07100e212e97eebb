"""What is known of each shipped model."""

from dataclasses import dataclass

import yaml

from densenas.models import FOLDER, NAMES


@dataclass(frozen=True)
class Card:
    name: str
    scale: int
    params: int
    multi_adds: int
    """For a 720p picture."""
    psnr: dict[str, float]
    """In dB on clean reductions, by test set."""
    data: str
    """What it was trained on, and on which terms."""
    compute: str


def cards() -> list[Card]:
    facts = yaml.safe_load((FOLDER / "cards.yaml").read_bytes())
    return [Card(name, **facts[name]) for name in NAMES]
