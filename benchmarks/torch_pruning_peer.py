"""Torch-Pruning at its best: by the criterion that comes nearest the original on other samples."""

import copy
from typing import Any

import torch
import torch_pruning as tp
from torch import nn

from densenas.graph.cost import count
from densenas.graph.running import call
from densenas.quality.judge import Judge
from densenas.quality.outputs import outputs_of
from densenas.tasks.base import take_samples

from published import Published

STEPS, GRADIENT_BATCHES, NORM_BATCHES = 60, 4, 8
CRITERIA = {
    "L2, local": (tp.importance.GroupMagnitudeImportance, False),
    "LAMP, global": (tp.importance.LAMPImportance, True),
    "Taylor, global": (tp.importance.GroupTaylorImportance, True),
}


def best(network: Published, share: float, round_to: int | None = None) -> tuple[str, nn.Module]:
    """Raises what Torch-Pruning does, if no criterion gives a network that runs."""
    judge = Judge(
        lambda batch: call(network.model, batch), network.batches[-4:], model=network.model
    )
    found, errors = {}, []
    for name, (criterion, is_global) in CRITERIA.items():
        try:
            model = pruned(network, share, criterion(), is_global, round_to)
            found[judge.loss(lambda batch, model=model: call(model, batch))] = name, model
        except Exception as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found[min(found)]


def pruned(
    network: Published, share: float, criterion: Any, is_global: bool, round_to: int | None
) -> nn.Module:
    model, example = copy.deepcopy(network.model), take_samples(network.batches[0], slice(1))
    # Its own examples for transformers prune the hidden layers of the MLPs alone.
    others = [name for name, own in model.named_modules() if isinstance(own, nn.Linear | nn.Conv2d)]
    hidden = [name for name in others if name.endswith(("fc1", "lin1"))]
    ignored = [name for name in others if name not in hidden] if hidden else [network.last_layer]
    pruner = tp.pruner.BasePruner(
        model,
        example,
        criterion,
        global_pruning=is_global,
        pruning_ratio=0.99,
        max_pruning_ratio=0.99,
        iterative_steps=STEPS,
        round_to=round_to,
        ignored_layers=[model.get_submodule(name) for name in ignored],
        output_transform=lambda output: next(iter(outputs_of(output).values())),
    )
    for batch in network.batches[:GRADIENT_BATCHES] if "Taylor" in type(criterion).__name__ else ():
        (output,) = outputs_of(call(model, batch)).values()
        # The original's own answers serve as labels.
        is_logits = output.ndim == 2
        loss = (
            nn.functional.cross_entropy(output, output.argmax(1))
            if is_logits
            else (output * torch.randn_like(output)).mean()
        )
        loss.backward()
    limit = share * count(model, example).multi_adds
    for _ in range(STEPS):
        pruner.step()
        if count(model, example).multi_adds <= limit:
            break
    model.zero_grad()
    torch.optim.swa_utils.update_bn(network.batches[:NORM_BATCHES], model)
    return model.eval()
