"""The trained models that come with densenas. Nothing here needs torch."""

from pathlib import Path

FOLDER = Path(__file__).parent
NAMES = ("x2", "x3", "x4", "x2-tiny", "x2-photo", "x3-photo", "x4-photo")
PHOTO = "-photo"
"""Ends the names of the models for compressed pictures."""


def file_of(name: str) -> Path:
    return FOLDER / f"{name}.safetensors"


def config_of(name: str) -> Path:
    return FOLDER / f"{name}.yaml"


def for_scale(scale: int) -> str | None:
    return f"x{scale}" if f"x{scale}" in NAMES else None
