"""int8 and `accelerate` on published networks, beside ONNX Runtime's quantiser and NNCF.

pip install timm transformers ultralytics openvino nncf
python benchmarks/accelerating.py [--prune] [--quick] [--keep DIR] [--only PART] [resnet18 ...]

Without --prune it is `export(int8=)` on 512 samples, and with it `accelerate` on 1,000. Each file
is made in a process of its own, on all cores, and scored on the test set. All are then timed in
turns, for one sample on one thread, with a stopwatch that shares no code with densenas. --keep
reuses the files that are in DIR. NNCF's accuracy-aware mode can take an hour, and --quick leaves it
out. Use an idle machine. published.py describes the data.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import nn

import densenas
from densenas.deploy.onnx_graph import flattened, onnx_graph
from densenas.tasks.base import batch_size, take_samples

import quantising_peers as peers
from published import NETWORKS, Published

ALL = "densenet121 yolov5n mobilenetv3 imdn resnet18 resnet50 deit-tiny distilbert minilm"
PRUNED = "densenet121 distilbert resnet50 deit-tiny yolov5n resnet18 minilm"
ATTENDING = ("deit-tiny", "distilbert", "minilm")


def feed_of(inputs: Any) -> dict[str, np.ndarray]:
    named = inputs if isinstance(inputs, dict) else {"input": inputs}
    return {name: x.contiguous().numpy() for name, x in named.items()}


def example_of(network: Published) -> Any:
    return take_samples(network.batches[0], slice(1))


def runner(
    file: Path, threads: int, sized_like: dict | None = None
) -> Callable[[dict], np.ndarray]:
    if "openvino" not in file.name and "nncf" not in file.name:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(file, options)
        return lambda feed: session.run(None, feed)[0]
    model = (core := peers.openvino().Core()).read_model(file)
    if sized_like:
        model.reshape({name: list(x.shape) for name, x in sized_like.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed)[0]


class FileModel(nn.Module):
    """Runs a file on one sample at a time, as it is timed."""

    def __init__(self, file: Path, has_logits: bool) -> None:
        super().__init__()
        self.run, self.has_logits = runner(file, torch.get_num_threads()), has_logits
        self.place = nn.Parameter(torch.zeros(()))

    def forward(self, x: torch.Tensor | None = None, **tokens: torch.Tensor) -> Any:
        output = torch.cat([torch.from_numpy(self.run(feed)) for feed in singly(tokens or x)])
        return SimpleNamespace(logits=output) if self.has_logits else output


def singly(batch: Any) -> list[dict[str, np.ndarray]]:
    samples = [take_samples(batch, slice(at, at + 1)) for at in range(batch_size(batch))]
    if isinstance(batch, dict):  # without the padding
        samples = [{k: x[:, : s["attention_mask"].sum()] for k, x in s.items()} for s in samples]
    return list(map(feed_of, samples))


def make(name: str, network: Published, file: Path, write: Callable[[Path], object]) -> None:
    """Writes `file`, and its figures beside it."""
    if not file.with_suffix(".json").exists():
        started = time.perf_counter()
        result = write(file)
        figures = {"seconds": time.perf_counter() - started, "said": str(result or "")}
        figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        figures["score"] = network.score(FileModel(file, name == "distilbert"))
        file.with_suffix(".json").write_text(json.dumps(figures | {"file": file.name}))


def make_peers(name: str, folder: Path, quick: bool) -> None:
    network, attends = NETWORKS[name](), name in ATTENDING
    graph = onnx_graph(flattened(network.model, example_of(network)), free_batch=False)
    feeds = [feed for batch in network.batches[:16] for feed in singly(batch)]
    variants = [("float32", lambda: graph), ("float in openvino", lambda: graph)]
    variants += [(f"ort {k}", v) for k, v in peers.onnx_runtime_variants(graph, feeds, attends)]
    for variant, build in variants:
        make(
            name, network, folder / f"{variant}.onnx", lambda f, b=build: f.write_bytes(b()) and ""
        )
    openvino = peers.openvino()

    def make_nncf(variant: str, build: Callable[..., Any], *more: Any) -> Path:
        def write(file: Path) -> None:
            model = openvino.Core().read_model(bytes(graph))
            if not attends and name != "imdn":
                model.reshape(list(feeds[0]["input"].shape))
            openvino.save_model(build(model, feeds, attends, *more), file, compress_to_fp16=False)

        make(name, network, file := folder / f"nncf {variant}.xml", write)
        return file

    default, max_drop = make_nncf("default", peers.nncf_default), 0.1 if name == "imdn" else 1.0
    if not quick and (labelled := [(singly(x)[0], label) for x, label in network.labelled()]):

        def on_labels(file: Path) -> float:
            run = runner(file, torch.get_num_threads())
            outputs = [torch.from_numpy(run(feed)) for feed, _ in labelled]
            return network.metric(outputs, [label for _, label in labelled])

        # Otherwise that mode returns the default's model.
        if on_labels(folder / "float32.onnx") - on_labels(default) > max_drop:
            make_nncf(
                "accuracy-aware", peers.nncf_accuracy_aware, labelled, network.metric, max_drop
            )


def make_ours(name: str, folder: Path, runtime: str, prune: bool) -> None:
    network = NETWORKS[name]()
    model, batches = network.model, network.batches
    if prune:
        write = partial(densenas.accelerate, model, batches, runtime=runtime)
    else:
        del batches[512 // batch_size(batches[0]) :]
        write = partial(densenas.export, model, example_of(network), int8=batches, runtime=runtime)
    make(name, network, folder / f"{'accelerate' if prune else 'int8'} in {runtime}.onnx", write)


def show(name: str, folder: Path) -> None:
    feed = feed_of(example_of(NETWORKS[name]()))
    rows = [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]
    rows.sort(key=lambda row: row["file"] != "float32.onnx")
    runs = [runner(folder / row["file"], 1, feed) for row in rows]

    def seconds(run: Callable[[dict], object]) -> float:
        run(feed)  # Its weights are then in the cache, as when it runs alone.
        started = time.perf_counter()
        run(feed)
        return time.perf_counter() - started

    rounds = [list(map(seconds, runs)) for _ in range(25)]
    print(f"\n{name}: {1000 * statistics.median(each[0] for each in rounds):.2f} ms in float32")
    for at, row in enumerate(rows):
        file, speed = folder / row["file"], statistics.median(each[0] / each[at] for each in rounds)
        size = sum(part.stat().st_size for part in folder.glob(f"{file.stem}.[obx]*")) / 1e6
        print(f"  {file.stem:24} {row['score']:6.2f} at {speed:4.2f}× {size:6.1f} MB", end="")
        print(
            f", made in {row['seconds']:.0f} s" + f" and {row['peak']:.1f} GB" * bool(row["said"])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*")
    parser.add_argument("--prune", action="store_true")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--only", choices=["peers", "onnx", "openvino"], help="Make these alone.")
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.networks or (PRUNED if args.prune else ALL).split():
            (folder := Path(args.keep or scratch, name)).mkdir(parents=True, exist_ok=True)
            jobs = {"peers": partial(make_peers, name, folder, args.quick)}
            jobs |= {
                x: partial(make_ours, name, folder, x, args.prune) for x in ("onnx", "openvino")
            }
            for job in (
                [jobs[args.only]] if args.only else [*jobs.values(), partial(show, name, folder)]
            ):
                with ProcessPoolExecutor(1, context) as process:
                    process.submit(job).result()


if __name__ == "__main__":
    main()
