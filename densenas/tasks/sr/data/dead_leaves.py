"""Dead-leaves images: shapes of all sizes that hide one another, as things in photographs do."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from densenas.tasks.sr.bicubic import reduce
from densenas.tasks.sr.data.pairs import Pair, pair_of

_SHAPES = 2500
_OVERSAMPLING = 3
_CORNERS = np.array([1 + 1j, 1 - 1j, -1 - 1j, -1 + 1j])


@dataclass(frozen=True)
class Leaves:
    seed: int
    side: int

    def stamp(self) -> str:
        return str(self)

    def read(self, scale: int) -> Pair:
        return pair_of(f"leaves-{self.seed}", self.draw(), scale)

    def draw(self) -> np.ndarray:
        random = np.random.default_rng(self.seed)
        side = self.side * _OVERSAMPLING
        canvas = Image.new("RGB", (side, side), "grey")
        pen = ImageDraw.Draw(canvas)
        grain = random.uniform(0, np.pi)
        for _ in range(round(_SHAPES * (self.side / 256) ** 2)):
            x, y = random.uniform(0, side, 2)
            # A density of 1/r³ makes the picture look the same at every magnification.
            radius = min(4 * _OVERSAMPLING / np.sqrt(1 - random.random()), side / 3)
            colour = (random.uniform(20, 235) + random.normal(0, 20, 3)).clip(0, 255)
            fill = tuple(int(level) for level in colour)
            if random.random() < 0.4:
                pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill)
                continue
            # Most edges of a building share a few directions.
            angle = grain if random.random() < 0.5 else random.uniform(0, np.pi)
            stretch = np.exp(random.uniform(-1.8, 1.8))
            corners = _CORNERS.real * stretch + 1j * _CORNERS.imag / stretch
            corners = corners * radius * np.exp(1j * angle) + complex(x, y)
            pen.polygon([(corner.real, corner.imag) for corner in corners], fill)
        return reduce(np.asarray(canvas), _OVERSAMPLING)


def dead_leaves(patch: int) -> list[Leaves]:
    """About two megapixels of them, in images that hold a large patch of side `patch`."""
    side = 256 * (1 + patch // 256)
    return [Leaves(seed, side) for seed in range(max(2**21 // side**2, 1))]
