"""Keeps the methods of a model's own library right once the model has been shrunk."""

import copy
import functools
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from torch import nn

from densenas.errors import DenseNASError
from densenas.graph.sized_calls import WrappedMethod
from densenas.space.changes import Change, indices, spans

_TIMM_WIDTHS = ("num_features", "head_hidden_size", "embed_dim", "in_features", "hidden_size")
_YOLO_MARK = "densenas_shrunk"


def adapt_to_library(shrunk: nn.Module, original: nn.Module, changes: Mapping[str, Change]) -> None:
    """`shrunk` is a copy of `original` to which `changes` have been made."""
    yolo = getattr(sys.modules.get("ultralytics.nn.tasks"), "BaseModel", ())
    for path, module in shrunk.named_modules():
        prefix = f"{path}." * bool(path)
        is_host = hasattr(type(module), "save_pretrained") or isinstance(module, yolo)
        if not (is_host or hasattr(type(module), "get_classifier")):
            continue
        inside = {at[len(prefix) :]: changes[at] for at in changes if at.startswith(prefix)}
        if inside and hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = _refuse_to_save
        if inside and hasattr(type(module), "get_classifier"):
            _set_timm_widths(module, original.get_submodule(path), inside)
            if any(change.merged for change in inside.values()):
                vars(module)["reset_classifier"] = SamePooling(module, "reset_classifier")
        if inside and isinstance(module, yolo):
            vars(module)[_YOLO_MARK] = ShrunkYolo()
            # Its exporter swaps in this twin of `forward`, which holds the old widths.
            for block in (inner for inner in module.modules() if hasattr(inner, "forward_split")):
                vars(block)["forward_split"] = block.forward


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise DenseNASError(
        "No config describes this model's layers, so from_pretrained could not load it. Shrink a "
        "transformers model with portable=True, or use densenas.save and densenas.load(into=)."
    )


class SamePooling(WrappedMethod):
    """timm's `reset_classifier`, where tokens are merged for the pooling that there is."""

    def __call__(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool not in (None, getattr(self.module, "global_pool", None)):
            raise DenseNASError(
                "This model merges tokens, so it must keep its pooling. Change that before "
                "shrinking, or leave tokens out of moves."
            )
        self.run(num_classes)


def _set_timm_widths(shrunk: Any, original: Any, changes: Mapping[str, Change]) -> None:
    """Those by which `reset_classifier`, and users, build a new head."""
    classifier = original.get_classifier()
    classifier = classifier[0] if isinstance(classifier, tuple) else classifier
    widths: dict[int, int] = {}  # For each old width, the new one of the last layer to read it.
    for path, layer in original.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            kept = changes.get(path, Change()).keep.get("weight", [None, None])[1]
            old = layer.weight.shape[1]
            widths[old] = len(indices(spans(kept))) or old
        if layer is classifier:
            break
    if not isinstance(classifier, nn.Linear | nn.Conv2d):
        return  # The features are the output, and keep their width.
    holders = [(shrunk, original)]
    if hasattr(getattr(original, "head", None), "reset"):
        holders.append((shrunk.head, original.head))
    for holder, before in holders:
        for name in _TIMM_WIDTHS:
            if isinstance(old := vars(before).get(name), int):
                vars(holder)[name] = widths.get(old, old)


class ShrunkYolo:
    """Marks a shrunk model of ultralytics. Making one, or unpickling one, extends that library.

    Its trainers build a network anew from the YAML, and offer no hook but their own subclasses.
    For a model without this mark the extended methods do what they did.
    """

    def __init__(self) -> None:
        _extend_ultralytics()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShrunkYolo, ()


@functools.cache
def _extend_ultralytics() -> None:
    from ultralytics.engine.model import Model
    from ultralytics.nn.modules import Conv
    from ultralytics.nn.tasks import BaseModel

    usual_fuse, usual_load, usual_train = BaseModel.fuse, BaseModel.load, Model.train

    @functools.wraps(usual_fuse)
    def fuse(self: Any, *args: Any, **kwargs: Any) -> Any:
        for block in list(self.modules()) if hasattr(self, _YOLO_MARK) else ():
            if isinstance(block, Conv) and hasattr(block, "bn") and not _is_foldable(block):
                block.conv, block.forward = nn.Sequential(block.conv, block.bn), block.forward_fuse
                del block.bn
        return usual_fuse(self, *args, **kwargs)

    @functools.wraps(usual_load)
    def load(self: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        given = weights.get("ema") or weights["model"] if isinstance(weights, dict) else weights
        if hasattr(given, _YOLO_MARK):
            _take_layers(self, given)
        return usual_load(self, weights, *args, **kwargs)

    @functools.wraps(usual_train)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self.model, _YOLO_MARK):  # With no checkpoint it would ignore the model.
            self.ckpt = self.ckpt or {"model": self.model}
        return usual_train(self, *args, **kwargs)

    BaseModel.fuse, BaseModel.load, Model.train = fuse, load, train


def _is_foldable(block: Any) -> bool:
    return isinstance(block.conv, nn.Conv2d) and isinstance(block.bn, nn.BatchNorm2d)


def _take_layers(fresh: Any, shrunk: Any) -> None:
    for key in ("nc", "channels", "kpt_shape"):
        if key in shrunk.yaml and not np.array_equal(fresh.yaml.get(key), shrunk.yaml[key]):
            raise DenseNASError(
                f"This model was shrunk with {key} {shrunk.yaml[key]}, and the data has "
                f"{fresh.yaml.get(key)}. Train the original on this data first, and shrink that."
            )
    fresh.model = copy.deepcopy(shrunk.model).float().train(fresh.training)
    vars(fresh).update({key: note for key, note in vars(shrunk).items() if "densenas" in key})
