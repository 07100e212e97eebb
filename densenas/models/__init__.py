"""The trained models that come with densenas. Nothing here needs torch."""

from pathlib import Path

FOLDER = Path(__file__).parent
NAMES = ("x2", "x3", "x4", "x2-tiny")


def file_of(name: str) -> Path:
    return FOLDER / f"{name}.safetensors"
