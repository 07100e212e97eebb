"""A copy of anyone's model, or the reason why there can be none."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError, first_line
from densenas.graph.nested import tree_leaves


def copied(model: nn.Module, memo: dict[int, Any] | None = None) -> Any:
    """`memo` has stand-ins for some of its tensors, by their ids."""
    # deepcopy refuses tensors with a history, which the older weight_norm leaves behind.
    past = [leaf for leaf in tree_leaves(_held(model)) if isinstance(leaf, Tensor) and leaf.grad_fn]
    try:
        return copy.deepcopy(model, {id(x): x.detach().clone() for x in past} | (memo or {}))
    except Exception as error:
        raise DenseNASError(
            f"The model cannot be copied: {first_line(error)}. Make copy.deepcopy(model) work."
        ) from error


def aliased(model: nn.Module) -> Any:
    """A copy whose parameters share the memory of the model's, until their `data` is set."""
    parameters = model.parameters()
    return copied(model, {id(x): nn.Parameter(x.detach(), x.requires_grad) for x in parameters})


def require_rebuildable(model: nn.Module) -> None:
    """Refuses a model whose copy could not be followed as it runs, or changed by itself."""
    for path, module in model.named_modules():
        name = f"'{path}'" if path else "The model"
        if isinstance(module, torch.jit.ScriptModule):
            raise DenseNASError(f"{name} is TorchScript. Pass the module that it was made from.")
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise DenseNASError(f"{name} is a lazy module with no weights yet. Run the model once.")
    for function in filter(inspect.isfunction, _held(model)):
        if any(cell.cell_contents is model for cell in function.__closure__ or ()):
            raise DenseNASError(
                f"A copy of the model would still use the original, through {function.__qualname__}"
                ". Make that a method."
            )


def _held(model: nn.Module) -> list[Any]:
    return [value for module in model.modules() for value in vars(module).values()]
