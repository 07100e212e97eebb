"""The shipped models: their gain over Lanczos on JPEGs, and their time beside older ones.

python benchmarks/shipped.py gains Set14 GB82 [--kernel lanczos]
python benchmarks/shipped.py times ../before

`times` takes another checkout, and runs its models and these with this code. Use an idle machine.
"""

import argparse
import io
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

import densenas
from densenas import models
from densenas.cli.app import execute
from densenas.deploy.latency import side_by_side
from densenas.tasks.sr.enlarging.tiling import Enlarger
from densenas.tasks.sr.scoring.evaluation import ScoringSet
from densenas.tasks.sr.scoring.luminance_metrics import score

CASES = [(2, 95), (2, 85), (2, 75), (2, 50), (3, 85), (4, 85)]
"""Scales and JPEG qualities."""


def gain(folder: Path, scale: int, quality: int, kernel: Image.Resampling) -> float:
    """In dB, of `upscale` with no --model. Pillow reduces, compresses and gives the baseline."""
    gains = []
    with TemporaryDirectory() as scratch:
        for number, pair in enumerate(ScoringSet(folder, scale).pairs):
            small, big = (Path(scratch, f"{number}.{suffix}") for suffix in ("jpg", "png"))
            original = Image.fromarray(pair.large)
            original.resize(pair.small.shape[1::-1], kernel).save(small, quality=quality)
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                execute(["upscale", str(small), f"--out={big}", f"--scale={scale}"])
            lanczos = Image.open(small).resize(original.size, Image.Resampling.LANCZOS)
            ours, theirs = (
                score(np.array(made), pair.large, scale)["psnr"]
                for made in (Image.open(big), lanczos)
            )
            gains.append(ours - theirs)
    return mean(gains)


@torch.no_grad()
def times(checkout: Path) -> None:
    tensors = [torch.rand(1, 3, *size) for size in [(64, 64), (128, 128), (256, 256), (360, 640)]]
    picture = np.random.default_rng(0).integers(0, 256, (1080, 1440, 3), np.uint8)
    for name in models.NAMES:
        if not (file := checkout / "densenas/models" / models.file_of(name).name).exists():
            continue
        pair = densenas.load(name), densenas.load(file)
        enlargers = [Enlarger(network, int(name[1]), frozen=True) for network in pair]
        for enlarger in enlargers:
            enlarger.expect(12_000_000)
        plain = [side_by_side(*(partial(network, x) for network in pair), 9) for x in tensors]
        shares = ", ".join(f"{1 / timing.speed_up:.2f}" for timing in plain)
        small, large = (
            side_by_side(*(partial(enlarger, pixels) for enlarger in enlargers), rounds)
            for pixels, rounds in [(picture[:600, :800], 15), (picture, 9)]
        )
        print(
            f"{name}: {shares} of the time as a module, from 64×64 up; in upscale's tiles, "
            f"{1 / small.speed_up:.2f} at 800×600 and {1 / large.speed_up:.2f} at 1440×1080",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["gains", "times"])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--kernel", default="bicubic", help="what reduces the originals")
    given = parser.parse_args()
    if given.part == "times":
        times(given.folders[0])
        return
    kernel = Image.Resampling[given.kernel.upper()]
    for scale, quality in CASES:
        gains = (f"{gain(folder, scale, quality, kernel):.2f}" for folder in given.folders)
        print(f"×{scale}, quality {quality}: {' / '.join(gains)}", flush=True)


if __name__ == "__main__":
    main()
