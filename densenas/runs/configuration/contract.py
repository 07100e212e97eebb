"""What every search space must satisfy, as a test that users can run on their own."""

import copy
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.nested import floating_tensors
from densenas.graph.running import seeded
from densenas.runs.configuration.spaces import Space
from densenas.space.derived import extract
from densenas.space.genotype import STATES, Genotype, States
from densenas.space.junction import searched_junctions
from densenas.space.wiring import Wiring

GENOTYPES = 3


def check_space(
    space: str | Callable[..., nn.Module],
    example_input: Tensor | tuple[Any, ...] | None = None,
    **options: Any,
) -> None:
    """Raises `DenseNASError` with the first way in which `space` breaks the contract.

    Args:
        space: a class or function that makes the supernet, or a name as `--space` takes it.
        example_input: without it the space is one for super-resolution, and must enlarge a
            picture of any size by its option `scale`, or else by 2.
        options: its arguments.

    >>> import densenas
    >>> densenas.check_space("asdcb", scale=3, blocks=1, layers=2)
    """
    factory = Space(space).factory if isinstance(space, str) else space
    with seeded(0):
        model = factory(**options)
    with seeded(0):
        again = factory(**options)
        inputs = torch.rand(2, 3, 13, 10) if example_input is None else example_input
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        _require(
            _close(list(model.parameters()), list(again.parameters())),
            "the same seed must give the same weights: draw them from torch's own generator",
        )
        wiring = Wiring(model.eval())
        if example_input is None:
            scale = options.get("scale", 2)
            shape, wanted = tuple(model(*inputs).shape), (2, 3, 13 * scale, 10 * scale)
            _require(shape == wanted, f"×{scale} of 2×3×13×10 is not {shape}")
        _check_junctions(model, wiring, inputs)
        for seed in range(GENOTYPES):
            _check_derived(model, _random_genotype(wiring, seed), inputs)


def _check_junctions(model: nn.Module, wiring: Wiring, inputs: tuple[Any, ...]) -> None:
    unused = searched_junctions(model).keys() - wiring.junctions.keys()
    unused |= set(wiring.dense().removed)
    _require(not unused, f"nothing reads the junction '{min(unused, default='')}'")
    alphas = [j.alpha for j in wiring.junctions.values() if j.alpha is not None]
    _require(all(alpha.abs().max() <= 1e-3 for alpha in alphas), "α must start within 0.001 of 0")
    # Layers that start at zero, and equal α, would hide a difference.
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.05)
        for alpha in alphas:
            alpha.normal_(std=0.5)
    _require(
        _close(model(*inputs), wiring.module(*inputs)),
        "its traced graph computes something else: keep forward free of state and of chance",
    )


def _check_derived(model: nn.Module, genotype: Genotype, inputs: tuple[Any, ...]) -> None:
    _require(
        _close(extract(model, genotype)(*inputs), _masked(model, genotype)(*inputs)),
        "a derived network differs from the supernet with the cut weights at zero",
    )


def _random_genotype(wiring: Wiring, seed: int) -> Genotype:
    rng = random.Random(seed)
    junctions: dict[str, States] = {}
    for name, junction in wiring.junctions.items():
        allowed = STATES if junction.has_pointwise else STATES[::2]
        junctions[name] = {source: rng.choice(allowed) for source in junction.sources}
        junctions[name][rng.choice(list(junction.sources))] = "full"
    return wiring.genotype(junctions)


@torch.no_grad()
def _masked(model: nn.Module, genotype: Genotype) -> nn.Module:
    masked = copy.deepcopy(model)
    for name, junction in searched_junctions(masked).items():
        slices = junction.layer.weight.split(junction.widths, 1)
        centre: Any = (..., *(size // 2 for size in junction.kernel))
        for weight, state in zip(slices, genotype.junctions[name].values(), strict=True):
            keep = torch.full_like(weight, state == "full")
            keep[centre] = state != "cut"
            weight *= keep
    return masked


def _close(ours: Any, theirs: Any) -> bool:
    a, b = floating_tensors(ours), floating_tensors(theirs)
    _require(bool(a), "its output holds no floating-point tensor")
    return a.keys() == b.keys() and all(
        a[path].shape == b[path].shape and (a[path] - b[path]).norm() <= 1e-4 * b[path].norm()
        for path in a
    )


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise DenseNASError(f"This space breaks the contract: {rule}.")
