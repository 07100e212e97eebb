"""densenas against the plain way, side by side in one run. Use an idle machine.

python benchmarks/speed.py [search] [derived] [schedule] [data] [compile] [--device cuda]
"""

import argparse
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import densenas
from densenas.darts.search import Search
from densenas.deploy.latency import Stopwatch, side_by_side
from densenas.deploy.runtimes import RUNTIMES
from densenas.deploy.runtimes.base import Target
from densenas.graph import cost
from densenas.runs.configuration.config import Config
from densenas.runs.configuration.overrides import from_flags
from densenas.runs.run import Run
from densenas.runs.session import Session
from densenas.tasks.sr.data_settings import DataSettings
from densenas.training.retraining import Retraining

from plain import PlainSearch

SIZES = {"paper, 16×48×48": ("preset=paper",), "quick, 8×24×24": ("search.optimizer=adam",)}


def setup(device: str, *settings: str) -> Run:
    return Run(Config.resolve(from_flags({}, [f"device={device}", *settings])), Session())


def waiting(work: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """A GPU takes several steps between waits, as it does in a search."""

    def run() -> None:
        for _ in range(steps_per_call(device)):
            work()
        torch.get_device_module(device).synchronize()

    return run


def steps_per_call(device: torch.device) -> int:
    return 1 if device.type == "cpu" else 5


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(repeats))


def searcher(of: Run, **changes: object) -> Search:
    settings = of.config.search.but(**{"warmup": 0, "compile": False} | changes)
    loop = Search(of.supernet(), of.task, settings, device=of.device)
    loop.step = 1  # on step 0 it would also look at the genotype
    return loop


def saved_bytes(work: Callable[[], object]) -> int:
    """The most that autograd holds for backward at any moment of `work`."""
    holders: dict[int, list[int]] = {}
    peak = 0

    class Saved:
        def __init__(self, tensor: torch.Tensor) -> None:
            nonlocal peak
            self.tensor, storage = tensor.detach(), tensor.untyped_storage()
            self.key = storage.data_ptr()
            holders.setdefault(self.key, []).append(storage.nbytes())
            peak = max(peak, sum(sizes[0] for sizes in holders.values() if sizes))

        def __del__(self) -> None:
            holders[self.key].pop()

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        work()
    return peak


def matmul_rate(device: torch.device) -> float:
    """Multiply-adds a second: the better of BLAS and a 1×1 convolution, which is oneDNN's."""
    side = 2048 if device.type == "cpu" else 8192
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    picture = matrix.view(1, side, 1, side).permute(0, 3, 1, 2)
    ways = [lambda: matrix @ matrix, lambda: torch.conv2d(picture, matrix[:, :, None, None])]
    best = min(seconds(waiting(way, device), 5) for way in ways)
    return steps_per_call(device) * side**3 / best


def search(device: str) -> None:
    rate = matmul_rate(setup(device).device)
    print(f"Matrix multiplication: {2 * rate / 1e9:.0f} GFLOP/s")
    for size, settings in SIZES.items():
        of = setup(device, *settings)
        for order in (1, 2):
            _search_step(of, size, order, rate)


def _search_step(of: Run, size: str, order: int, rate: float) -> None:
    ours, config = searcher(of, order=order), of.config.search
    plain = PlainSearch(ours.model, config.lr, config.alpha_lr)
    train, val = (
        tuple(x.contiguous().to(of.device) for x in next(of.task.batches(part, 0)))
        for part in ("weights", "alpha")
    )

    def baseline() -> None:
        plain.step(train, val, order)

    timing = side_by_side(waiting(ours.advance, of.device), waiting(baseline, of.device), 9)
    step = timing.seconds / steps_per_call(of.device)
    # Convolutions of a forward pass's size: 3 for the weights, then 2 or 12 for α.
    work = cost.count(ours.model, train[:1]).multi_adds * (5 if order == 1 else 15)
    unreplayed = searcher(of, order=order, cuda_graphs=False)
    kept, plain_kept = saved_bytes(unreplayed.advance), saved_bytes(baseline)
    print(
        f"Search step, {size}, order {order}: {step * 1000:.1f} ms, {timing.speed_up:.2f} times as"
        f" fast; {work / step / rate:.0%} of the matrix rate; keeps {kept / 1e6:.0f} MB of"
        f" {plain_kept / 1e6:.0f} MB ({kept / plain_kept:.0%})"
    )
    if of.device.type == "cuda":
        timing = side_by_side(waiting(unreplayed.advance, of.device), waiting(baseline, of.device))
        print(f"  With no CUDA graph: {timing.speed_up:.2f} times as fast")


def derived(device: str) -> None:
    """The paper's ten blocks with the sub-pixel tail, wired by a short search."""
    of = setup(device, "space.blocks=10")
    supernet = of.supernet()
    densenas.search(supernet, of.task, device=of.device, **dict(of.config.search) | {"steps": 300})
    started = time.perf_counter()
    small = densenas.derive(supernet, of.task, budget="33%").model
    print(f"Deriving ten blocks to 33%: {time.perf_counter() - started:.0f} s")
    dense = densenas.derive(supernet, of.task, budget="100%").model
    eager = Target(RUNTIMES["torch"], of.device)
    runtimes = ("torch", "onnx") if of.device.type == "cpu" else ("torch",)
    timings = {
        name: Stopwatch(dense, of.task.example(), Target(RUNTIMES[name], of.device)).time(small)
        for name in runtimes
    }
    if of.device.type == "cpu":
        fast, fast_dense = (
            densenas.for_inference(m, torch.rand(1, 3, 8, 8)) for m in (small, dense)
        )
        for name, rival in [
            ("torch, for_inference", dense),
            ("torch, both for_inference", fast_dense),
        ]:
            timings[name] = Stopwatch(rival, of.task.example(), eager).time(fast)
    else:
        half = replace(eager, precision=torch.float16)
        timings["half"] = Stopwatch(dense, of.task.example(), half).time(small)
    for name, timing in timings.items():
        print(f"720p, {name}: {timing.seconds * 1000:.1f} ms, {timing.speed_up:.2f} times as fast")


def data(device: str) -> None:
    of = setup(device, "preset=paper")
    step = seconds(waiting(searcher(of, order=1).advance, of.device), 3) / steps_per_call(of.device)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "images")
        folder.mkdir()
        for count in (80, 800):
            for number in range(len(list(folder.iterdir())), count):
                coarse = np.random.default_rng(number).integers(0, 256, (57, 85, 3), np.uint8)
                Image.fromarray(coarse).resize((2040, 1356)).save(folder / f"{number}.jpg")
            # A process of its own, so that its memory is that of loading alone.
            command = [sys.executable, __file__, "--load", scratch, "--step", str(step)]
            wait, flat_out, private = map(float, subprocess.check_output(command).split())
            print(
                f"{count} images of 2040×1356: a step waits {wait * 1000:.2f} ms for its two"
                f" batches ({wait / step:.2%}); with no steps between, a batch takes"
                f" {flat_out * 1000:.2f} ms; {private / 1e6:.0f} MB of private memory"
            )


def load(scratch: Path, step: float) -> None:
    settings = DataSettings(train=scratch / "images", cache=scratch / "cache", batch=16, patch=48)
    task = densenas.SuperResolution(2, settings)
    streams = [task.batches_for(torch.device("cpu"), part, 0) for part in ("weights", "alpha")]
    waits = []
    for _ in range(21):
        waits.append(seconds(lambda: [next(stream) for stream in streams]))
        time.sleep(step)
    flat_out = seconds(lambda: [next(streams[n % 2])[0].shape for n in range(2000)]) / 2000
    status = Path("/proc/self/status").read_text()  # Linux only
    private = 1024 * int(status.partition("RssAnon:")[2].split()[0])
    print(statistics.mean(waits[1:]), flat_out, private)  # nothing is read ahead of the first


def compile(device: str) -> None:
    of = setup(device, *(["preset=paper"] if setup(device).device.type != "cpu" else []))
    eager, compiled = (searcher(of, order=1, compile=flag) for flag in (False, True))
    start_up = seconds(waiting(compiled.advance, of.device))
    timing = side_by_side(waiting(compiled.advance, of.device), waiting(eager.advance, of.device))
    print(f"torch.compile: {start_up:.0f} s to start, then {timing.speed_up:.2f} times as fast")


def schedule(device: str) -> None:
    """How long the paper preset takes, from a few of its steps."""
    of = setup(device, "preset=paper")
    network = densenas.extract(of.supernet(), of.wiring.dense())
    settings = of.config.retrain.but(compile=False)
    retraining = Retraining(network, of.retraining_task, settings, device=of.device)
    for loop in (searcher(of), retraining):
        work = waiting(loop.advance, of.device)
        work()
        hours = seconds(work, 3) / steps_per_call(of.device) * loop.settings.steps / 3600
        print(f"The paper preset's {loop.stage}, dense and with no early stop: {hours:.1f} h")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (search, derived, schedule, data, compile)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"Default: all of {', '.join(parts)}.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--step", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        sys.exit(load(arguments.load, arguments.step))
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in arguments.parts or parts:
        parts[name](arguments.device)
