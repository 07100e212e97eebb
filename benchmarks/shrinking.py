"""`shrink` on published networks, beside Torch-Pruning.

pip install timm transformers torch-pruning
python benchmarks/shrinking.py [--steps N] [resnet18:70,67t ...]

A case is a network and its budgets in percent: of multiply-adds or, with a `t`, of time in ONNX
Runtime. Use an idle machine, and one network a process for the peak of memory. published.py
describes the data.
"""

import argparse
import io
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
import torch
from torch import nn

from densenas.graph.copying import aliased
from densenas.graph.cost import count
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import call, placed_like
from densenas.quality.judge import Judge
from densenas.shrinking.config import Rule
from densenas.shrinking.finetune import recover
from densenas.shrinking.pipeline import Shrinker
from densenas.tasks.base import take_samples

from published import NETWORKS, Published

CASES = """densenet121:70,50,67t distilbert:33,40t,36t imdn:50,67t resnet18:70,67t resnet50:58
deit-tiny:70"""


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


def peer(network: Published, share: float, round_to: int | None = None) -> tuple[str, Any]:
    from torch_pruning_peer import best

    try:
        return best(network, share, round_to)
    except Exception as error:
        return f"fails with {type(error).__name__}", None


class Case:
    """One network, measured once for all its budgets."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.network, self.options = NETWORKS[name](), options
        self.unseen = self.network.batches[32:36]
        # Without steps, more batches would only add to the peak of memory.
        del self.network.batches[32 : 36 if options.steps else -4]
        self.model = self.network.model.to(options.device)
        self.shrinker = Shrinker(
            self.model, self.network.batches, device=options.device, keep_class=True
        )
        first = take_samples(self.network.batches[0], slice(1))
        self.example = self.shrinker.example = torch.rand(1, 3, 96, 96) if name == "imdn" else first
        self.is_measured = False
        print(f"{name}: dense {self.network.score(self.model):.2f}")

    def share(self, percent: int) -> None:
        rule = Rule(budget=f"{percent}%", cost="multi-adds")
        started = time.perf_counter()
        entrants = {"densenas": self.shrinker.derive(rule).model}
        if not self.is_measured:
            self.report_effort(time.perf_counter() - started)
        if self.network.blocks:
            shallow, share = self.without_last_layers(percent / 100)
            entrants[f"without its last layers, at {share:.0%}"] = shallow
        elif self.options.peer:
            criterion, model = peer(self.network, percent / 100)
            entrants[f"Torch-Pruning ({criterion})"] = model
        task = self.options.steps and self.shrinker.recovery_task(rule)
        for tool, model in entrants.items():
            line = f"  {percent}% {tool}: {self.network.score(model):.2f}" if model else f"  {tool}"
            for runtime in self.options.runtimes if tool == "densenas" else ():
                line += f", {speed_up(model, self.model, self.example, runtime):.2f}× in {runtime}"
            if model and task:
                took = seconds(
                    partial(recover, model, task, self.options.steps, 0, self.shrinker.device)
                )
                line += f"; {self.network.score(model):.2f} after its steps, {took:.0f} s"
            print(line, flush=True)

    def without_last_layers(self, share: float) -> tuple[nn.Module, float]:
        """As many as bring it nearest to `share` of its MACs, with the share that is left."""
        blocks = (model := aliased(self.model)).get_submodule(self.network.blocks)
        whole = count(model, self.example).multi_adds
        del blocks[-1]
        each = 1 - count(model, self.example).multi_adds / whole
        dropped = max(1, round((1 - share) / each))
        del blocks[len(blocks) + 1 - dropped :]
        return model, 1 - dropped * each

    @torch.no_grad()
    def report_effort(self, took: float) -> None:
        """In plain forward passes over the 512 samples, of which a quarter are timed."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

        def forward(batch: Any) -> None:
            tensors(call(self.model, placed_like(self.model, batch))).popitem()[1].cpu()

        plain = [map_tensors(torch.Tensor.contiguous, own) for own in self.network.batches[:8]]
        one = 4 * sum(seconds(partial(forward, batch)) for batch in plain)
        print(f"  shrinking took {took:.0f} s, or {took / one:.1f} passes; peak {peak:.2f} GB")
        self.is_measured = True

    def quality(self, model: nn.Module) -> str:
        """The test score and, as that is noisy, the distance on samples that nothing fitted."""
        judge = Judge(partial(call, self.model), self.unseen, model=self.model)
        distance = judge(partial(call, model)).error
        return f"{self.network.score(model):.2f} ({distance:.1%} from the original)"

    def latency(self, percent: int) -> None:
        """The others get the share of multiply-adds at which they measure as fast."""
        found = self.shrinker.derive(Rule(budget=f"{percent}%", cost="latency", runtime="onnx"))
        aim = speed_up(found.model, self.model, self.example)
        share = found.cost.multi_adds / found.dense_cost.multi_adds
        print(f"  latency {percent}%: {self.quality(found.model)}, {aim:.2f}×, at {share:.0%}")
        makers = {
            "multi-adds": lambda own: (
                self.shrinker.derive(Rule(budget=own, cost="multi-adds")).model
            ),
            "Torch-Pruning": lambda own: peer(self.network, own, round_to=16)[1],
        }
        for tool, make in makers.items() if self.options.peer else ():
            own = round(share, 2)
            for _ in range(self.options.tries):
                if (model := make(own)) is None:
                    print(f"  {tool} fails")
                    break
                speed = speed_up(model, self.model, self.example)
                print(f"  {tool}: {self.quality(model)}, {speed:.2f}×, at {own:.0%}")
                if abs(speed / aim - 1) < 0.04:
                    break
                own = round(own * (speed / aim) ** 1.3, 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=CASES.split())
    parser.add_argument("--steps", type=int, default=0, help="of equal recovery for both tools")
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tries", type=int, default=2, help="to match the latency budget's speed")
    parser.add_argument("--runtimes", nargs="*", default=["onnx", "torch"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, _, budgets in (case.partition(":") for case in options.cases):
        case = Case(name, options)
        for budget in budgets.split(","):
            (case.latency if budget.endswith("t") else case.share)(int(budget.removesuffix("t")))
