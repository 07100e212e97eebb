"""`shrink` on published networks, beside Torch-Pruning.

pip install timm transformers torch-pruning
python benchmarks/shrinking.py table [--steps N] [resnet18:70 ...]
python benchmarks/shrinking.py latency [resnet18:67 ...]
python benchmarks/shrinking.py effort

See published.py for the data.
"""

import argparse
import io
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
from torch import nn

import densenas
from densenas.graph.nested import tensors
from densenas.graph.running import call, placed_like
from densenas.shrinking.derivation import Shrinker
from densenas.shrinking.recovery import recover
from densenas.shrinking.rule import Rule
from densenas.tasks.base import take_samples

from published import NETWORKS, Published

TABLE = "densenet121:70,50 distilbert:33 imdn:50 resnet18:70 resnet50:58 deit-tiny:70"
LATENCY = "densenet121:67 resnet18:67 imdn:67 distilbert:40"


def speed_up(small: nn.Module, dense: nn.Module, example: Any, runtime: str = "onnx") -> float:
    """A stopwatch of its own, which shares no code with the engine's."""
    inputs = example if isinstance(example, dict) else {"x": example}

    def runner(model: nn.Module) -> Callable[[], object]:
        if runtime == "torch":
            return torch.no_grad()(lambda: model(*inputs.values()))
        file, is_text = io.BytesIO(), isinstance(example, dict)
        exported = torch.onnx.export(
            model,
            tuple(inputs.values()),
            None if is_text else file,
            input_names=list(inputs),
            dynamo=is_text,
            verbose=False,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph = exported.model_proto.SerializeToString() if is_text else file.getvalue()
        session = onnxruntime.InferenceSession(graph, options)
        feed = {name: x.contiguous().numpy() for name, x in inputs.items()}
        return lambda: session.run(None, feed)

    runs = runner(dense), runner(small)
    pairs = [[seconds(run) for run in runs] for _ in range(35)]
    return statistics.median(a / b for a, b in pairs[5:])


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def example_of(name: str, network: Published) -> Any:
    return (
        torch.rand(1, 3, 128, 128) if name == "imdn" else take_samples(network.batches[0], slice(1))
    )


def peer(
    network: Published, share: float, round_to: int | None = None
) -> tuple[str, nn.Module | None]:
    from torch_pruning_peer import best

    try:
        return best(network, share, round_to)
    except Exception as error:
        return f"fails: {type(error).__name__}", None


def table(name: str, shares: list[int], options: argparse.Namespace) -> None:
    network = NETWORKS[name]()
    shrinker = Shrinker(network.model, network.batches, device=options.device, keep_class=True)
    example = example_of(name, network)
    print(f"{name}: dense {network.score(network.model):.2f}")
    for share in shares:
        rule = Rule(budget=f"{share}%", cost="multi-adds")
        entrants = {"densenas": shrinker.derive(rule).model} if "densenas" in options.tools else {}
        if "torch-pruning" in options.tools:
            criterion, model = peer(network, share / 100)
            entrants[f"Torch-Pruning ({criterion})"] = model
        for tool, model in entrants.items():
            line = f"  {share}% {tool}"
            if model is not None:
                line += f": {network.score(model):.2f}"
                for runtime in options.runtimes:
                    line += (
                        f", {speed_up(model, network.model, example, runtime):.2f}× in {runtime}"
                    )
            if model is not None and options.steps:
                task = shrinker.recovery_task(rule, options.steps)
                took = seconds(lambda: recover(model, task, options.steps, 0, shrinker.device, ()))  # noqa: B023
                line += f"; {network.score(model):.2f} after {options.steps} steps in {took:.0f} s"
            print(line)


def latency(name: str, shares: list[int], options: argparse.Namespace) -> None:
    """The other two get the share of multiply-adds at which they measure as fast."""
    network = NETWORKS[name]()
    shrinker = Shrinker(network.model, network.batches, device="cpu", keep_class=True)
    shrinker.example = example = example_of(name, network)
    makers = {
        "multi-adds": lambda share: (
            shrinker.derive(Rule(budget=share, cost="multi-adds", repair=False)).model
        ),
        "torch-pruning": lambda share: peer(network, share, round_to=16)[1],
    }
    print(f"{name}: dense {network.score(network.model):.2f}")
    for percent in shares:
        found = shrinker.derive(Rule(budget=f"{percent}%", cost="latency", runtime="onnx"))
        aim = speed_up(found.model, network.model, example)
        share = found.cost.multi_adds / found.dense_cost.multi_adds
        print(f"  latency {percent}%: {network.score(found.model):.2f}, {aim:.2f}×, at {share:.0%}")
        for tool, make in makers.items():
            if tool not in options.tools:
                continue
            own = share
            for tries_left in (2, 1, 0):
                model = make(own := round(own, 2))
                speed = speed_up(model, network.model, example) if model else aim
                if abs(speed / aim - 1) < 0.04 or not tries_left:
                    break
                own *= (speed / aim) ** 1.5
            if tool == "multi-adds":
                model = shrinker.derive(Rule(budget=own, cost="multi-adds")).model
            print(
                f"  {tool}: "
                + (f"{network.score(model):.2f}, {speed:.2f}×, at {own:.0%}" if model else "fails")
            )


def effort(name: str, shares: list[int], options: argparse.Namespace) -> None:
    """The time of `shrink`, in plain forward passes over its samples."""
    network = NETWORKS[name]()
    model, batches = network.model.to(options.device), network.batches[:32]
    del network

    @torch.no_grad()
    def forward(some: list[Any]) -> None:
        for batch in some:
            batch = batch if isinstance(batch, dict) else batch.contiguous()
            next(iter(tensors(call(model, placed_like(model, batch))).values())).cpu()

    forward(batches[:2])
    one = seconds(lambda: forward(batches))
    took = seconds(
        lambda: densenas.shrink(
            model, batches, budget=f"{shares[0]}%", cost="multi-adds", device=options.device
        )
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{name}: {took:.0f} s, or {took / one:.1f} passes of {one:.1f} s; peak {peak:.1f} GB")


if __name__ == "__main__":
    parts = {
        "table": (table, TABLE),
        "latency": (latency, LATENCY),
        "effort": (effort, "densenet121:70"),
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=parts)
    parser.add_argument("cases", nargs="*", help="network:percent[,percent]")
    parser.add_argument("--steps", type=int, default=0, help="of equal recovery for both tools")
    parser.add_argument("--tools", default="densenas,multi-adds,torch-pruning")
    parser.add_argument("--runtimes", nargs="*", default=["onnx", "torch"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    part, usual = parts[options.part]
    for case in options.cases or usual.split():
        name, _, shares = case.partition(":")
        part(name, [int(share) for share in shares.split(",")], options)
