"""The default data: photographs that are inside scikit-image's wheel and free to use."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import files
from pathlib import Path

from densenas.tasks.sr.bicubic import zoomed
from densenas.tasks.sr.data.pairs import Pair, digest, file_stamp, pair_of
from densenas.tasks.sr.formats.reading import read_rgb


@cache
def _folder() -> Path:
    """It moved in scikit-image 0.27."""
    one = next(file for file in files("scikit-image") or () if file.name == "astronaut.png")
    return Path(one.locate()).parent


@dataclass(frozen=True)
class Photograph:
    name: str
    zoom: float = 1

    @property
    def path(self) -> Path:
        return _folder() / self.name

    def stamp(self) -> str:
        return f"{self} {file_stamp(self.path)}"

    def read(self, scale: int) -> Pair:
        pixels = read_rgb(self.path)
        pair = pair_of(f"{self.name} at {self.zoom:.0%}", zoomed(pixels, self.zoom), scale)
        return replace(pair, digest=digest(pixels))


# Each zoom is a training image of its own, so the richest photographs are drawn most often.
# Those with JPEG artefacts appear only reduced, which removes the artefacts.
_ZOOMS = {
    "astronaut.png": (1, 0.85, 0.7, 0.55),
    "motorcycle_left.png": (1, 0.85, 0.7, 0.55),
    "coffee.png": (1, 0.8, 0.6),
    "camera.png": (1, 0.7),
    "rocket.jpg": (0.6,),
    "ihc.png": (0.6,),
    "brick.png": (0.7,),
    "grass.png": (1,),
    "gravel.png": (1,),
}
TRAINING = [Photograph(name, zoom) for name, zooms in _ZOOMS.items() for zoom in zooms]
VALIDATION = [Photograph("chelsea.png"), Photograph("coins.png")]
