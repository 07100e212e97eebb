"""Tells what kind each output of a model is, from its class, its names, shapes and values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.nested import TreePath
from densenas.quality.classes import Classes
from densenas.quality.detections import (
    Detections,
    ListedDetections,
    QueryDetections,
    RawDetections,
    score_columns,
)
from densenas.quality.distributions import are_probabilities
from densenas.quality.embeddings import Embeddings
from densenas.quality.enlargements import Enlargements, is_enlargement, small_picture
from densenas.quality.measure import Measure, Observation
from densenas.quality.next_token import NextToken
from densenas.quality.outputs import channel_axis, floating, name_of, shapes_in
from densenas.quality.tagging import Tags
from densenas.quality.values import Prototypes, Values

MEASURES: dict[str, type[Measure[Any]]] = {
    kind.name: kind
    for kind in (Classes, Tags, Embeddings, NextToken, Detections, Enlargements, Values)
}
BY_PRODUCTS = ("hidden_states", "attentions", "encoder_last_hidden_state", "router_logits")
"""Endings of the names of what transformers returns beside a result."""
EMBEDDING_NAMES = ("embedding", "embeddings", "embeds", "pooler_output", "last_hidden_state")


def recognise(
    seen: Sequence[Observation], model: nn.Module | None, named: str | None, has_class_labels: bool
) -> tuple[list[Measure[Any]], bool]:
    """A measure for each output that matters, the chief one first, and whether its kind is known.

    The user may have `named` the kind of the first output that can be of it.
    """
    floats = floating(seen[0].outputs)
    if not floats:
        raise DenseNASError("The model returns no floating tensor, so no change can be judged.")
    if any(x.isnan().any() for batch in seen for x in batch.outputs.values()):
        raise DenseNASError("The model's own output holds a NaN. Look at its data and weights.")
    modules = [] if model is None else list(model.modules())
    if named in (None, "detections") and (found := _detections(seen, modules, bool(named))):
        # YOLO's segmenters return ((rows, prototypes), by-products), or for export the pair.
        beside = [path for path in floats if path and found.path[:-1] == path[:-1]]
        if not isinstance(found, RawDetections):
            has_queries = isinstance(found, QueryDetections)
            beside = [path for path in beside if has_queries and "mask" in name_of(path)]
        return [found, *(Prototypes(path, seen) for path in beside if floats[path].ndim == 4)], True
    paths = _results([path for path in floats if all(path in batch.outputs for batch in seen)])
    paths = [path for path in paths if not _repeats(floats[path], [*floats.values()])]
    kinds = {path: _kind(path, seen, modules) if named != "values" else named for path in paths}
    if has_class_labels and named is None and not any(kinds.values()):
        axes = floats[paths[0]].ndim
        kinds[paths[0]] = "classes" if axes == 2 else "tags" if axes > 3 else None
    if named is not None and named not in kinds.values():
        fitting = [path for path in paths if _can_be(named, path, seen[0])]
        if not fitting:
            shapes = shapes_in(floats)
            raise DenseNASError(f"No output of the model can be {named}: it gives {shapes}.")
        kinds[fitting[0]] = named
    paths.sort(key=lambda path: (kinds[path] != named if named else False, kinds[path] is None))
    return [MEASURES[kinds[path] or "values"](path, seen) for path in paths], bool(kinds[paths[0]])


def _results(paths: list[TreePath]) -> list[TreePath]:
    """Without what comes along with the result that people use."""
    if used := [path for path in paths if "sentence_embedding" in path]:
        return used
    if used := [path for path in paths if name_of(path).endswith("_embeds")]:
        return used
    used = [path for path in paths if not any(str(key).endswith(BY_PRODUCTS) for key in path)]
    return used or paths


def _repeats(x: Tensor, others: list[Tensor]) -> bool:
    """Whether `x` is the logits of another output."""
    if x.ndim != 2 or x.shape[1] < 2:
        return False
    alike = [other for other in others if other is not x and other.shape == x.shape]
    return any(torch.allclose(x.softmax(1), other.to(x), atol=1e-4) for other in alike)


def _kind(path: TreePath, seen: Sequence[Observation], modules: list[Any]) -> str | None:
    x, name = seen[0].outputs[path], name_of(path).lower()
    if x.ndim < 2:
        return None
    if is_enlargement(seen[0], path):
        return "upscaling"
    width = x.shape[channel_axis(x)]
    if name.endswith(EMBEDDING_NAMES) and width > 1:
        return "embeddings"
    if name.endswith(("start_logits", "end_logits")):
        return "classes"
    if width == 1:
        return None
    if kind := _kind_by_model(x, width, modules):
        return kind
    if "logit" in name or all(_is_softmax(batch.outputs[path]) for batch in seen):
        return "classes" if x.ndim == 2 else "tags"
    if x.ndim == 2 and width >= 16 and bool(((x.float().norm(dim=1) - 1).abs() < 0.01).all()):
        return "embeddings"
    return None


def _kind_by_model(x: Tensor, width: int, modules: list[Any]) -> str | None:
    """By the outermost module that says what it returns, so a wrapper is looked through."""
    labelled = "classes" if x.ndim == 2 else "tags"
    layers = [part for part in modules if isinstance(part, nn.Linear | nn.Conv2d)]
    for module in modules:
        is_last = not layers or any(part is layers[-1] for part in module.modules())
        if hasattr(module, "can_generate"):  # transformers
            title, config = type(module).__name__, module.config
            if title.endswith(("Classification", "Segmentation")) and width == config.num_labels:
                problem = getattr(config, "problem_type", None)
                return labelled if problem in (None, "single_label_classification") else "values"
            if width == getattr(config.get_text_config(), "vocab_size", None):
                is_causal = module.can_generate() and "Masked" not in title
                return "next-token" if is_causal else "classes"
            if title.endswith("Model") and is_last and width == getattr(config, "hidden_size", 0):
                return "embeddings"
        elif getattr(module, "num_classes", None) == width:
            return labelled
        elif getattr(module, "num_classes", None) == 0 and is_last:  # timm, without its head
            return "embeddings"
        elif type(module).__module__.startswith("torchvision.models") and is_last:
            head = layers[-1].weight.shape[0] if layers else 0
            if head == width and (x.ndim > 2 or isinstance(layers[-1], nn.Linear)):
                is_segmenter = "segmentation" in type(module).__module__
                return labelled if x.ndim == 2 or is_segmenter else None
    vocabularies = {part.num_embeddings for part in modules if isinstance(part, nn.Embedding)}
    has_head = bool(layers) and getattr(layers[-1], "out_features", None) == width
    return "next-token" if x.ndim == 3 and width in vocabularies and has_head else None


def _is_softmax(x: Tensor) -> bool:
    """Or its logarithm."""
    return any(map(are_probabilities, (x.float(), x.float().exp())))


def _can_be(kind: str, path: TreePath, seen: Observation) -> bool:
    if kind == "upscaling":
        return small_picture(seen, path) is not None
    x = seen.outputs[path]
    if kind in ("classes", "tags"):
        return x.ndim >= (1 if kind == "classes" else 3)
    return kind != "detections" and x.ndim >= 2 and (x.ndim > 3 or x.shape[-1] != 1)


def _detections(
    seen: Sequence[Observation], modules: list[Any], is_named: bool
) -> Measure[Any] | None:
    outputs = seen[0].outputs
    for path, x in outputs.items():
        *folder, name = path or (None,)
        beside = [key for key in ("logits", "pred_logits", "scores") if (*folder, key) in outputs]
        if name == "pred_boxes" and beside and beside[0] != "scores":
            return QueryDetections(path, seen, (*folder, beside[0]))
        if name == "boxes" and "scores" in beside and x.shape[-1] == 4:
            return ListedDetections(path, seen)
        if not x.is_floating_point():
            continue
        if _is_listed(path, seen, is_named):
            return ListedDetections(path, seen)
        if all(_is_raw(batch.outputs.get(path, x), is_named) for batch in seen):
            counts = [part.nc for part in modules if isinstance(getattr(part, "nc", None), int)]
            return RawDetections(path, seen, counts[-1] if counts else None)
    return None


def _is_listed(path: TreePath, seen: Sequence[Observation], is_named: bool) -> bool:
    """Rows of corners, a score and a whole number."""
    given = [batch.outputs[path] for batch in seen if path in batch.outputs]
    if not all(x.ndim in (2, 3) and x.shape[-1] == given[0].shape[-1] >= 6 for x in given):
        return False
    rows = torch.cat([x.flatten(0, -2)[:, :6] for x in given]).float()
    is_valid = (rows[:, 4] >= 0) & (rows[:, 4] <= 1) & (rows[:, 5] == rows[:, 5].round().abs())
    is_box = (rows[:, 2:4] >= rows[:, :2]).all(1).float().mean() > 0.9
    return bool(is_valid.all()) and (is_named or bool(is_box and rows[:, :4].max() > 8))


def _is_raw(x: Tensor, is_named: bool) -> bool:
    """Many rows, of boxes in pixels and scores that are mostly near zero."""
    if not score_columns(x) or is_named:
        return bool(score_columns(x))
    rows = (x.mT if x.shape[1] < x.shape[2] else x).float()
    has_sizes = bool((rows[..., 2:4] >= 0).all() and rows[..., :4].amax((0, 1)).min() > 4)
    return rows.shape[1] >= 64 and has_sizes and bool(rows[..., 4].median() < 0.1)
