"""Times each command and public function on a usual input, and on one ten times as large.

python benchmarks/scaling.py [commands] [functions] [sources] [front]

Use an idle machine. A ratio far above 10 is a fault. The inputs are generated.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import densenas
from densenas.search_spaces.asdcn import ASDCN
from densenas.shrinking.config import Rule
from densenas.shrinking.pipeline import Shrinker

Works = Iterator[tuple[str, Callable[[], object]]]
STEPS = 10


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def table(works: Callable[[Path, int], Works]) -> None:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        sizes = works(Path(first), 1), works(Path(second), 10)
        for (name, small), (_, tenfold) in zip(*sizes, strict=True):
            usual, large = seconds(small), seconds(tenfold)
            print(f"| `{name}` | {usual:.2f} | {large:.2f} | {large / usual:.1f} |", flush=True)


def commands(folder: Path, size: int) -> Works:
    """The network has 2 or 20 blocks, and the folder 10 or 100 pictures."""
    (folder / "pictures").mkdir()
    for number in range(10 * size):
        coarse = np.random.default_rng(number).integers(0, 256, (24, 32, 3), np.uint8)
        Image.fromarray(coarse).resize((128, 96)).save(folder / "pictures" / f"{number}.png")
    space = f"--set space.blocks={2 * size} --set space.layers=4 --data pictures --steps {STEPS}"
    for command in [
        "spaces",
        "models",
        f"search {space} --samples 64",
        "derive --budget 50% --samples 64",
        f"retrain --steps {STEPS}",
        "info",
        "plot --out blocks.svg",
        "report",
        "export --out model.onnx",
        "export --int8 --out int8.onnx",
        "evaluate --model x2-tiny --data pictures",
        "upscale pictures --model x2-tiny --out large",
        f"run {space} --samples 64",
        f"compare {space} --seeds 1 --samples 64",
        f"tune {space} --trials 2 --samples 64",
    ]:
        line = [sys.executable, "-m", "densenas", *command.split()]
        yield (
            command.split()[0] + " --int8" * ("--int8" in command),
            lambda line=line: subprocess.run(line, cwd=folder, check=True, capture_output=True),
        )


class DenseChain(nn.Module):
    def __init__(self, blocks: int, layers: int, growth: int = 8) -> None:
        super().__init__()
        self.head, self.tail = nn.Conv2d(3, growth, 3, padding=1), nn.Conv2d(growth, 3, 1)
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(growth * (n + 1), growth, 3, padding=1) for n in range(layers))
            for _ in range(blocks)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.head(x)
        for block in self.blocks:
            features = [x]
            for layer in block:
                features.append(layer(torch.cat(features, 1)).relu())
            x = x + features[-1]
        return self.tail(x)


def patches() -> list[torch.Tensor]:
    return list(torch.rand(8, 8, 3, 16, 16))


def functions(folder: Path, size: int) -> Works:
    """The network has 3 or 30 dense blocks of four layers."""
    model, pairs = DenseChain(3 * size, 4), [(x, x) for x in patches()]
    task, x = densenas.Task(pairs, pairs[:2], nn.functional.l1_loss), pairs[0][0]
    file, made = folder / "small.safetensors", dict[str, object]()

    def keeping(name: str, work: Callable[[], object]) -> tuple[str, Callable[[], object]]:
        return name, lambda: made.update({name: work()})

    yield keeping("relax", lambda: densenas.relax(model, x))
    yield "skipped", lambda: densenas.skipped(made["relax"])
    yield "search", lambda: densenas.search(made["relax"], task, steps=STEPS)
    yield "derive", lambda: densenas.derive(made["relax"], task, budget="50%")
    yield keeping("shrink", lambda: densenas.shrink(model, task, budget="50%"))
    small = made["shrink"]
    yield "extract", lambda: densenas.extract(model, small.genotype)
    yield "retrain", lambda: densenas.retrain(small.model, task, steps=STEPS)
    yield "validate", lambda: densenas.validate(small.model, task)
    yield "save", lambda: densenas.save(small.model, file)
    yield "load", lambda: densenas.load(file, into=DenseChain(3 * size, 4))
    yield "plot", lambda: densenas.plot(small, folder / "layers.svg")
    yield "for_inference", lambda: densenas.for_inference(small.model, x)
    yield "export", lambda: densenas.export(small.model, x, folder / "small.onnx")
    yield "check_space", lambda: densenas.check_space("asdcb", blocks=2 * size, tail="subpixel")


def sources() -> None:
    for layers in (15, 30, 60):
        model = DenseChain(1, layers)
        took = seconds(lambda model=model: densenas.shrink(model, patches(), budget="50%"))
        print(f"{layers} sources: {took:.1f} s", flush=True)


def front() -> None:
    task, model = densenas.SuperResolution(), ASDCN(blocks=4, tail="subpixel")
    rule = Rule(budget="33%").resolved(None)[0]
    one = seconds(lambda: Shrinker(model, task).derive(rule))
    ten = seconds(lambda: Shrinker(model, task).front(rule))
    print(f"One size takes {one:.1f} s, and the front {ten / one:.2f} times as long")


PARTS: dict[str, Callable[[], None]] = {
    "commands": lambda: table(commands),
    "functions": lambda: table(functions),
    "sources": sources,
    "front": front,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    warnings.simplefilter("ignore")
    for part in parser.parse_args().parts:
        PARTS[part]()
