"""Times `densenas upscale`, start to end, against another checkout with the same model.

    git worktree add ../before COMMIT
    python benchmarks/upscale.py ../before

The two take turns, so that a busy machine slows both alike. Needs Linux or macOS.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent


def write_photograph(path: Path, megapixels: float) -> None:
    """A 4:3 mosaic of a photograph, so that it has a photograph's detail at any size."""
    import pyvips

    height = round(math.sqrt(megapixels * 1e6 * 3 / 4))
    tile = pyvips.Image.new_from_file(str(files("skimage") / "data" / "coffee.png"))
    tile.embed(0, 0, height * 4 // 3, height, extend="mirror").jpegsave(str(path), Q=92)


def largest_difference(first: Path, second: Path) -> float:
    import pyvips

    a, b = (pyvips.Image.new_from_file(str(path), access="sequential") for path in (first, second))
    return (a - b).abs().max()


def upscale(checkout: Path, source: Path, out: Path, model: Path) -> tuple[float, float, float]:
    """Seconds, seconds of CPU, and peak megabytes."""
    out.unlink(missing_ok=True)
    command = [sys.executable, "-m", "densenas", "upscale", source, "--out", out]
    started = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--model", model, "--device", "cpu"],
        cwd=out.parent,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"upscale failed in {checkout}.")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--model", type=Path, help="a model file; default: the other's x2")
    parser.add_argument("--megapixels", type=float, nargs="+", default=[0.05, 0.5, 12])
    parser.add_argument("--suffix", default=".png", help="the output's format")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    checkouts = {"other": given.other.resolve(), "this": HERE}
    model = (given.model or given.other / "densenas/models/x2.safetensors").resolve()

    print("| Megapixels | Seconds | Seconds of CPU | Peak MB | Times as fast | Levels apart |")
    print("|---|---|---|---|---|---|")
    for megapixels in given.megapixels:
        with tempfile.TemporaryDirectory() as folder:
            write_photograph(source := Path(folder, "photo.jpg"), megapixels)
            outs = {name: Path(folder, name + given.suffix) for name in checkouts}
            rounds = [
                [upscale(path, source, outs[name], model) for name, path in checkouts.items()]
                for _ in range(given.rounds)
            ]
            levels = largest_difference(*outs.values())
        cells = [
            " → ".join(f"{statistics.median(r[side][n] for r in rounds):.1f}" for side in (0, 1))
            for n in range(3)
        ]
        ratio = statistics.median(other[0] / this[0] for other, this in rounds)
        print(f"| {megapixels:g} | {' | '.join(cells)} | {ratio:.2f} | {levels:g} |", flush=True)


if __name__ == "__main__":
    main()
