"""A runtime in 8 bits, for the prices of a network that will be quantised."""

import copy

from densenas.deploy.quantising.quantiser import SAFE_LEVELS, Quantiser, Recipe
from densenas.deploy.rewrites.structure import simplified
from densenas.deploy.runtimes.onnx import Feed, OnnxRuntime


def in_int8(runtime: OnnxRuntime, recipe: Recipe) -> OnnxRuntime:
    def prepared(graph: bytes, feed: Feed) -> bytes:
        return Quantiser(simplified(graph, feed), [feed], SAFE_LEVELS, time_only=True).written(
            recipe
        )

    twin = copy.copy(runtime)
    twin.name = (
        f"{runtime.name}-int8{'-dynamic' * recipe.dynamic}{'-cells' * recipe.space_to_depth}"
    )
    twin.prepared = prepared  # type: ignore[method-assign]
    return twin
