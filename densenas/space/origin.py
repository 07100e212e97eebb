"""Notes that a module carries through copying and shrinking, so that it can be saved alone."""

from typing import Any

from torch import fx, nn

_ORIGIN = "densenas_origin"


def notes(model: nn.Module) -> dict[str, Any]:
    """A copy of a graph module keeps only its `meta`."""
    return model.meta if isinstance(model, fx.GraphModule) else vars(model)


def origin_of(model: nn.Module) -> Any:
    """What was marked, or else the class and `hyperparameters` of a module that keeps those."""
    arguments = vars(model).get("hyperparameters")
    return notes(model).get(
        _ORIGIN, (type(model), arguments) if isinstance(arguments, dict) else None
    )


def mark_origin(model: nn.Module, origin: Any) -> None:
    notes(model)[_ORIGIN] = origin
