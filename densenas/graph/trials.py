"""Running a model in a way that may well fail, and leaving the process fit to go on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from densenas.errors import is_out_of_memory
from densenas.graph.nested import tree_map_only
from densenas.graph.running import quiet_trial

_ASSERTING: tuple[str, ...] = ("embedding", "index", "gather", "scatter", "take", "put", "nll_loss")
_ASSERTING += ("multinomial", "assert_async", "binary_cross_entropy", "max_unpool")


class _FirstOnTheCPU(TorchDispatchMode):
    """A bad index on CUDA is a device-side assert, after which no call in the process works."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__.lstrip("_").startswith(_ASSERTING):
            host = tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), (args, kwargs))
            with torch.random.fork_rng([]):
                func(*host[0], **host[1])
        return func(*args, **kwargs)


@contextmanager
def guarded() -> Iterator[None]:
    """Whatever goes wrong inside is an ordinary exception, and prints nothing."""
    with quiet_trial(), _FirstOnTheCPU() if torch.cuda.is_initialized() else nullcontext():
        yield


@contextmanager
def attempt() -> Iterator[None]:
    """As `guarded`, and the model's errors are passed over. Running out of memory is raised."""
    try:
        with guarded():
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
