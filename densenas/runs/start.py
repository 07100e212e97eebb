"""The model that a run of `retrain --model` starts from. The run keeps a copy of it."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.runs.model_file import Model
from densenas.runs.results import Derived, size_of
from densenas.space.genotype import Genotype

FOLDER = "start"
KEPT = f"{FOLDER}/inherited.safetensors"


@dataclass(frozen=True)
class Start:
    name: str
    """A shipped model's name, or where the model was."""
    content: bytes
    model: Model

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:16]

    def keep_in(self, run: Path) -> Derived:
        """As a derivation, so that all else treats it as one."""
        genotype, file = self.model.genotype, run / FOLDER / "genotype.json"
        if not (run / KEPT).exists():
            with atomic(run / KEPT) as partial:
                partial.write_bytes(self.content)
        if not file.exists():
            genotype.save(file)
        elif Genotype.load(file).junctions != genotype.junctions:
            raise DenseNASError(
                f"{file} was edited, but a model's weights fit only its own genotype.\n"
                "Move the file, and train it with 'densenas retrain --space NAME --genotype FILE'."
            )
        if kept := Derived.find(file.parent):
            return kept
        derived = Derived(
            **asdict(size_of(genotype, self.model.wiring)),
            name=FOLDER,
            rule="the model",
            junctions=genotype.junctions,
            shares=genotype.shares,
            model=KEPT,
            metrics=None,
            seconds=None,
            dense_seconds=None,
        )
        derived.save(file.parent)
        return derived
