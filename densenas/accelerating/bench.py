"""Runs and times any ONNX graph that has one model's inputs and outputs."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from densenas.deploy.flat_model import Feed, FlatModel, as_feed
from densenas.deploy.latency import side_by_side
from densenas.deploy.onnx_graph import flattened, onnx_graph
from densenas.deploy.rewrites.structure import simplified
from densenas.deploy.runtimes.base import Target
from densenas.deploy.runtimes.onnx import OnnxRuntime
from densenas.deploy.serialised import weights_folder
from densenas.errors import DenseNASError
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import arguments, placed_like

ROUNDS, SECONDS = 3, 0.8
"""The least that two graphs are timed for."""


class Bench:
    def __init__(
        self, model: nn.Module, example: Any, inputs: Any, runtime: OnnxRuntime, threads: int
    ) -> None:
        """Takes over `model`. Models are exported at `example`, and timed at `inputs`."""
        self.example, self.inputs, self.runtime, self._threads = example, inputs, runtime, threads
        self._flat = flat = FlatModel(model, placed_like(model, example))
        self.graph = onnx_graph(flat, free_batch=True)
        """The model in float32, as PyTorch exports it."""
        if weights_folder(self.graph):
            raise DenseNASError("This takes models of up to 2 GB in float32. Export it as it is.")
        self._shapes = {str(x.name): x.shape or () for x in self.model.graph.inputs}
        with torch.no_grad():
            self._output = flat.structured(*map(Tensor.clone, flat.inputs.values()))
        if not self.takes(inputs):
            raise self.misfit("input_size")
        run = self._runner(self.graph)
        self.seconds = side_by_side(run, run, ROUNDS, SECONDS).dense_seconds

    @cached_property
    def model(self) -> ir.Model:
        """`graph`, rewritten to do less work. If it is deleted, it is made again on demand."""
        return simplified(self.graph, self.feed(self.example))

    def exported(self, pruned: nn.Module) -> ir.Model:
        graph = onnx_graph(flattened(pruned, self.example), free_batch=True, like=self.graph)
        return simplified(graph, self.feed(self.example))

    def feed(self, inputs: Any) -> Feed:
        flat = self._flat
        return self._feed_of_call(*arguments(flat.model, placed_like(flat, inputs)))

    def takes(self, inputs: Any) -> bool:
        """Whether the sizes that the graph fixes are those of `inputs`."""
        return self._fits(self.feed(inputs))

    def _fits(self, feed: Feed) -> bool:
        return all(
            len(sizes) == feed[name].ndim
            and all(a == b for a, b in zip(sizes, feed[name].shape, strict=True) if type(a) is int)
            for name, sizes in self._shapes.items()
        )

    def misfit(self, what: str) -> DenseNASError:
        shapes = ", ".join(f"{name} {sizes}" for name, sizes in self._shapes.items())
        return DenseNASError(f"The ONNX file takes only {shapes}, which {what} does not fit.")

    def as_module(self, graph: bytes) -> nn.Module:
        """Takes the model's arguments and gives outputs of its types, but runs `graph`."""
        run = self.runtime.loaded(graph)

        @wraps(self._flat.model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not self._fits(feed := self._feed_of_call(args, kwargs)):
                raise self.misfit("the validation data")
            outputs = map(torch.from_numpy, run(feed))
            made = dict(zip(map(id, tensors(self._output).values()), outputs, strict=True))
            return map_tensors(lambda old: made[id(old)], self._output)

        module = nn.Module()
        module.register_buffer("place", torch.zeros(()))  # Inputs are placed like its tensors.
        module.forward = forward
        return module.eval()

    def speed_up(self, graph: bytes, over: bytes | None = None) -> float:
        """Over float32, unless another graph is given."""
        other = self._runner(over or self.graph)
        return side_by_side(self._runner(graph), other, ROUNDS, SECONDS).speed_up

    def is_slower_on_all_cores(self, graph: bytes) -> bool:
        """Than float32, on the threads that a runtime takes unless it is told otherwise."""
        if (threads := torch.get_num_threads()) <= self._threads:
            return False
        runs = self._runner(graph, threads), self._runner(self.graph, threads)
        return side_by_side(*runs, ROUNDS, SECONDS).speed_up < 1

    def _runner(self, graph: bytes, threads: int | None = None) -> Callable[[], object]:
        target = Target(self.runtime, torch.device("cpu"), threads=threads or self._threads)
        return self.runtime.compiled(graph, self.feed(self.inputs), target)

    def _feed_of_call(self, args: Any, kwargs: dict[str, Any]) -> Feed:
        named = self._flat.named_inputs(args, kwargs)
        if missing := [name for name in self._flat.inputs if name not in named]:
            raise DenseNASError(f"The data gives the model no {missing[0]}, as the example does.")
        return as_feed(named)
