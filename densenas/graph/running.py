"""Calling any model: its mode, its random numbers, and the place and layout of its inputs."""

import inspect
import io
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from densenas.errors import is_out_of_memory
from densenas.graph.nested import SequenceKey, map_tensors, register_pytree_node

T = TypeVar("T")


class NamedInputs(tuple):
    """A model's arguments in order, with the names that they had in their batch."""

    names: tuple[Any, ...]

    @classmethod
    def of(cls, values: Iterable[Any], names: Iterable[Any]) -> Self:
        inputs = cls(values)
        inputs.names = tuple(names)
        return inputs

    def _make(self, values: Iterable[Any]) -> Self:
        return self.of(values, self.names)


register_pytree_node(
    NamedInputs,
    lambda inputs: (list(inputs), inputs.names),
    NamedInputs.of,
    flatten_with_keys_fn=lambda t: ([(SequenceKey(i), x) for i, x in enumerate(t)], t.names),
)


def arguments(model: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`inputs` as positional and keyword arguments of `model`.

    A tuple is positional, a mapping is keywords, and anything else is the one argument.
    `NamedInputs` go by keyword if `forward` has the first name, or else from the point where it has
    all the names.
    """
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if not isinstance(inputs, NamedInputs):
        return inputs if type(inputs) is tuple else (inputs,), {}
    signature = inspect.signature(getattr(model, "_orig_mod", model).forward)
    named = list(zip(inputs.names, inputs, strict=True))
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    declared = {name for name, given in signature.parameters.items() if given.kind in kinds}
    first = max((i + 1 for i, (name, _) in enumerate(named) if name not in declared), default=0)
    first = 0 if named and named[0][0] in declared else first
    for split in (first, *range(len(named))):  # **kwargs may take what has no position
        try:
            signature.bind(*inputs[:split], **dict(named[split:]))
        except TypeError:
            continue
        return inputs[:split], dict(named[split:])
    return tuple(inputs), {}


def call(model: nn.Module, inputs: Any) -> Any:
    args, kwargs = arguments(model, inputs)
    return model(*args, **kwargs)


@contextmanager
def mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Puts `model` in a mode, and each of its modules back afterwards."""
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        model.train(before[0][1])  # some modules change their weights with their mode
        for module, was_training in before:
            module.training = was_training


@contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    """Seeds Python, NumPy, and torch on the CPU and `devices`, and restores them afterwards."""
    gpus = [device for device in set(devices) if device.type in ("cuda", "mps")]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            if gpu.type == "cuda":
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            else:
                torch.mps.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def dry_run(model: nn.Module, *, training: bool) -> Iterator[None]:
    """In a mode, without gradients, and with the same random numbers each time."""
    with mode(model, training=training), seeded(0, *devices_of(model)), torch.no_grad():
        yield


class RandomStream:
    """What torch would draw after `seeded`, in turns with other streams."""

    def __init__(self, seed: int, *devices: torch.device) -> None:
        self._gpus = [(torch.get_device_module(d), d) for d in devices if d.type in ("cuda", "mps")]
        with seeded(seed, *devices):
            self._states = self._read()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        outside = self._read()
        self._write(self._states)
        try:
            yield
        finally:
            self._states = self._read()
            self._write(outside)

    def _read(self) -> list[Tensor]:
        return [torch.get_rng_state(), *(kind.get_rng_state(gpu) for kind, gpu in self._gpus)]

    def _write(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for (kind, gpu), state in zip(self._gpus, states[1:], strict=True):
            kind.set_rng_state(state, gpu)


def resized(x: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """With these sizes, by axis. It repeats or cuts, so that token ids and masks stay valid."""
    for axis, size in sizes.items():
        x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x


@contextmanager
def full_precision() -> Iterator[None]:
    """Without TF32 or the like in place of float32, however the user has turned that on."""
    b: Any = torch.backends
    with ExitStack() as stack:
        # From the general down, so that a setting which only inherits is left to inherit.
        for scope in (b, b.cudnn, b.cuda.matmul, b.cudnn.conv, b.mkldnn.matmul, b.mkldnn.conv):
            if scope.fp32_precision != "ieee":
                stack.callback(setattr, scope, "fp32_precision", scope.fp32_precision)
                scope.fp32_precision = "ieee"
        yield


def devices_of(model: nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in chain(model.parameters(), model.buffers())}


def gpus_in_use() -> list[torch.device]:
    """Those to seed for code that may draw anywhere. To seed an unused card would start it."""
    if torch.cuda.is_initialized():
        return [torch.device("cuda", torch.cuda.current_device())]
    return [torch.device("mps")] * torch.mps.device_count()


def quiet_trial() -> AbstractContextManager[object]:
    """Around a call that may well fail: a graph module prints its traceback before it raises."""
    return redirect_stderr(io.StringIO())


def placed_like(model: nn.Module, values: T) -> T:
    """`values` with each tensor on the model's device, and floats in its precision."""
    like = _first_float(model)
    return values if like is None else _placed(values, like.device, like.dtype)


def placed_for_loss(model: nn.Module, values: T) -> T:
    """As `placed_like`, but in at least single precision, so that targets are not rounded."""
    like = _first_float(model)
    if like is None:
        return values
    return _placed(values, like.device, torch.promote_types(like.dtype, torch.float32))


def precision_of(model: nn.Module) -> torch.dtype:
    """That of its largest weight: a norm may be kept in a higher one."""
    return max((x for x in model.parameters() if x.is_floating_point()), key=Tensor.numel).dtype


def _first_float(model: nn.Module) -> Tensor | None:
    held = chain(model.parameters(), model.buffers())
    return next((tensor for tensor in held if tensor.is_floating_point()), None)


def _placed(values: T, device: torch.device, dtype: torch.dtype | None) -> T:
    def place(tensor: Tensor) -> Tensor:
        cuda = device.type == "cuda"
        if cuda and tensor.is_cpu and not tensor.is_pinned():  # so that the copy need not wait
            # `pin_memory()` keeps the strides, and so refuses an expanded tensor.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking=cuda)

    return map_tensors(place, values)


class MemoryFormat:
    """Lays a model's 4-D inputs out channels-last, unless it then fails, as `view` makes it."""

    def __init__(
        self, model: nn.Module, example: Any, modes: Iterable[bool] = (False, True)
    ) -> None:
        """Tries `example` with each of `modes` as `model.training`."""
        self.channels_last = True
        last, plain = self(example), map_tensors(Tensor.contiguous, example)
        self.channels_last = all(
            _runs(model, last, training) or not _runs(model, plain, training) for training in modes
        )

    def __call__(self, inputs: T) -> T:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format

        def lay_out(x: Tensor) -> Tensor:
            is_picture = x.ndim == 4 and x.is_floating_point()
            return x.contiguous(memory_format=layout) if is_picture else x

        return map_tensors(lay_out, inputs)


def _runs(model: nn.Module, inputs: Any, training: bool) -> bool:
    """Leaves the model's statistics, the inputs and the random state as they were."""
    buffers, inputs = map_tensors(Tensor.clone, (dict(model.named_buffers()), inputs))
    try:
        with dry_run(model, training=training), quiet_trial():
            functional_call(model, buffers, *arguments(model, inputs))
    except Exception as error:  # training may need targets
        if is_out_of_memory(error):
            raise
        return False
    return True
