"""Reading weights, and rebuilding a saved network from any instance of its class."""

import copy
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.copying import copied
from densenas.settings import Settings
from densenas.space.derived import Step, extract, steps_of
from densenas.space.junction import searched_junctions

MOST_VALUES = 4096
"""Of a buffer whose values are stored though `state_dict` omits it. RoPE's has under 1,000."""


class UnsavedBuffer(Settings):
    """A float buffer that `state_dict` omits, and that is wider than the weights."""

    dtype: Literal["float32", "float64"]
    values: list[float] | None = None


def load_state(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise DenseNASError(f"The weights in {path} do not fit this network: {cause}") from None


def read_state(path: Path) -> Mapping[str, Tensor]:
    """From a file of weights as any framework writes it."""
    if not path.is_file():
        raise DenseNASError(f"There is no weights file at {path}.")
    try:
        is_safetensors = path.suffix == ".safetensors"
        state = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception:
        raise DenseNASError(
            f"{path} is truncated, or holds more than tensors. Save model.state_dict() again."
        ) from None
    # Training frameworks wrap the state; the average of the weights is the one to ship.
    for key in ("params_ema", "params", "state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise DenseNASError(f"{path} holds no state_dict. Save model.state_dict() instead.")
    return state


def load_weights(model: nn.Module, path: Path) -> None:
    state = read_state(path)
    if not state.keys() <= model.state_dict().keys():
        state = {str(key).removeprefix("module."): value for key, value in state.items()}
    # A file may hold tied weights under only one of their names.
    ours = model.state_dict(keep_vars=True)
    given = {id(ours[name]): x for name, x in state.items() if name in ours}
    tied = {name: given[id(x)] for name, x in ours.items() if id(x) in given}
    load_state(model, tied | dict(state), path)


def wrapped_child(module: nn.Module) -> str | None:
    """The name of the model in a wrapper that changes only how it is run."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def unwrapped(model: nn.Module) -> nn.Module:
    return unwrapped(getattr(model, child)) if (child := wrapped_child(model)) else model


def without_wrappers(model: nn.Module) -> Callable[[str], str]:
    """Gives a path in `model` as it would be with no `DataParallel` or `torch.compile`."""
    modules = model.named_modules(remove_duplicate=False)
    inner = {f"{path}.{name}".lstrip(".") for path, m in modules if (name := wrapped_child(m))}

    def plain(path: str) -> str:
        names = path.split(".")
        return ".".join(n for at, n in enumerate(names, 1) if ".".join(names[:at]) not in inner)

    return plain


def after_steps(model: nn.Module, steps: Iterable[Step], path: Path) -> nn.Module:
    """A copy that has been through those of `steps` that it had not. It awaits its weights."""
    model = copied(model)
    for place, genotype in steps:
        plain = without_wrappers(model)
        if (place, genotype) in [(plain(at), done) for at, done in steps_of(model)]:
            continue
        modules = model.named_modules(remove_duplicate=False)
        part = next((module for at, module in modules if plain(at) == place), None)
        if part is None:
            raise DenseNASError(f"{path} is of a network with a module '{place}'. This has none.")
        # A wrapper that was itself shrunk is in the genotype's paths.
        changed = {at.partition(".")[0] for at in genotype.changes}
        while (child := wrapped_child(part)) and changed != {child}:
            part = getattr(part, child)
        if genotype.needs_supernet and not searched_junctions(part):
            where = f" as its '{place}'" if place else ""
            raise DenseNASError(
                f"{path} was derived from a supernet. Give into=densenas.relax(model, example)"
                f"{where}."
            )
        model = copied(model, {id(part): extract(part, genotype, fill=False)})
    return model


def wider_buffers(model: nn.Module) -> dict[str, UnsavedBuffer]:
    """As the frequencies of RoPE stay in float32 in a model of bfloat16."""
    saved, plain, found = model.state_dict().keys(), without_wrappers(model), {}
    narrowest = min((x.itemsize for x in model.parameters() if x.is_floating_point()), default=8)
    for name, x in model.named_buffers(remove_duplicate=False):
        if name not in saved and x.is_floating_point() and x.itemsize > max(narrowest, 2):
            is_small = x.ndim == 1 and len(x) <= MOST_VALUES and x.isfinite().all()
            dtype: Any = str(x.dtype).removeprefix("torch.")
            found[plain(name)] = UnsavedBuffer(dtype=dtype, values=x.tolist() if is_small else None)
    return found


def restore(
    model: nn.Module, state: Mapping[str, Tensor], wider: Mapping[str, UnsavedBuffer], path: Path
) -> None:
    """Gives `model` the values and the types of `state`. Tied weights stay so where they agree."""
    plain, ours = without_wrappers(model), model.state_dict(keep_vars=True)
    names = {plain(name): name for name in ours}
    state = {names.get(name, name): x for name, x in state.items()}
    types = {(ours[name].dtype, state[name].dtype) for name in ours if name in state}
    types = {(old, new) for old, new in types if old != new and new.is_floating_point}
    for name, x in model.named_buffers(remove_duplicate=False):
        if name not in ours and (buffer := wider.get(plain(name))):
            dtype = getattr(torch, buffer.dtype)
            was_rounded = x.dtype != dtype and buffer.values and (len(buffer.values),) == x.shape
            x.data = x.new_tensor(buffer.values, dtype=dtype) if was_rounded else x.data.to(dtype)
        elif name not in ours:  # It follows the weights, as it would in `model.to(dtype)`.
            x.data = x.data.to(dict(types).get(x.dtype, x.dtype))
    first: dict[int, Tensor] = {}
    for name, tensor in ((name, ours[name]) for name in ours if name in state):
        other = first.setdefault(id(tensor), state[name])
        if other is not state[name] and not other.equal(state[name]):
            holder, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(holder), attribute, tensor := copy.deepcopy(tensor))
        tensor.data = tensor.data.to(state[name].dtype)
    load_state(model, state, path)
