"""Finds the calls of a narrowed model whose Python still holds an old size, by running it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from densenas.graph.nested import map_tensors
from densenas.graph.running import call, mode
from densenas.graph.sized_calls import KINDS, Kind, Resize, basic_index, given_shape, shapes_of
from densenas.graph.tape import (
    FunctionMode,
    Op,
    Tape,
    buffers_restored,
    running_modules,
)
from densenas.shrinking.apply.changes import kept_shape
from densenas.shrinking.moves.connections import carried_channels
from densenas.shrinking.search.plan import Plan

Scope = tuple[str, str]
"""A module's path, and one of its methods."""


def resizes_for(plan: Plan, narrowed: nn.Module, inputs: Any) -> dict[str, list[Resize]]:
    """By module. `narrowed` has had all other changes, and `inputs` are those of the tapes."""
    found: dict[str, list[Resize]] = defaultdict(list)
    for training, tape in enumerate(plan.network.tapes):
        finder = _Finder(plan, tape)
        if not finder.due:
            continue
        with ExitStack() as stack:
            stack.enter_context(buffers_restored(narrowed))
            stack.enter_context(mode(narrowed, training=bool(training)))
            stack.enter_context(running_modules(narrowed, finder.enter, finder.leave))
            for scope in {(op.module, op.method) for op in finder.due.values()}:
                with suppress(AttributeError):  # the module was removed
                    stack.enter_context(finder.watching(narrowed.get_submodule(scope[0]), scope))
            with torch.no_grad(), finder:
                call(narrowed, map_tensors(Tensor.clone, inputs))
        for path, resize in finder.found:
            if resize not in found[path]:
                found[path].append(resize)
    return dict(found)


class _Call(NamedTuple):
    kind: Kind
    scope: Scope | None
    given: list[torch.Size]
    passed_on: list[torch.Size]
    """The shapes that a wrapped method further out sees, once the call has been resized."""


class _Finder(FunctionMode):
    def __init__(self, plan: Plan, tape: Tape) -> None:
        super().__init__()
        self.plan, self.found = plan, list[tuple[str, Resize]]()
        joins = ((layer.join.op, layer) for layer in carried_channels(plan) if layer.join)
        self._joins = {op.key: layer for op, layer in joins}
        sized = (op for op in tape.ops if KINDS.get(op.name, "cat") != "cat" and op.inputs)
        self.due = {op.key: op for op in tape.ops if op.key in self._joins}
        self.due |= {op.key: op for op in sized if self._changed_dims(op)}
        self._modules, self._counts = [""], Counter[tuple[str, str]]()
        self._log: list[_Call] = []
        self._starts: dict[Scope, int] = {}

    def enter(self, path: str, *_: Any) -> None:
        self._modules.append(path)

    def leave(self, *_: Any) -> None:
        self._modules.pop()

    @contextmanager
    def watching(self, module: nn.Module, scope: Scope) -> Iterator[None]:
        """Notes where in the log each call of a method begins."""
        method, was_set = getattr(module, scope[1]), scope[1] in vars(module)

        def noted(*args: Any, **kwargs: Any) -> Any:
            self._starts[scope] = len(self._log)
            return method(*args, **kwargs)

        vars(module)[scope[1]] = noted
        try:
            yield
        finally:
            del vars(module)[scope[1]]
            vars(module).update({scope[1]: method} if was_set else {})

    def intercept(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name not in KINDS:
            return func(*args, **kwargs)
        self._counts[self._modules[-1], name] += 1
        key = self._modules[-1], name, self._counts[self._modules[-1], name]
        kind, shapes, op = KINDS[name], shapes_of(args, kwargs), self.due.get(key)
        wanted = None if op is None else self._wanted(op, func, args, kwargs)
        if op is None or wanted is None:
            self._log.append(_Call(kind, None, shapes, shapes))
            return func(*args, **kwargs)
        (dim, sizes), scope = wanted, (op.module, op.method)
        width = sum(shape[dim] for shape in shapes)
        resize = Resize(
            method=op.method, kind=kind, ndim=len(shapes[0]), dim=dim, width=width, sizes=sizes
        )
        earlier = [entry for entry in self._log[self._starts[scope] :] if entry.kind == kind]
        nth = sum(resize.fits(c.given if c.scope == scope else c.passed_on) for c in earlier)
        self.found.append((op.module, resize.but(nth=nth)))
        passed_on = [shapes[at] for at in sizes] if kind == "cat" else shapes
        self._log.append(_Call(kind, scope, shapes, passed_on))
        return resize.apply(func, args, kwargs)

    def _changed_dims(self, op: Op) -> list[int]:
        axes = self.plan.network.axes(op.inputs[0]).items()
        return [dim for dim, units in axes if not self.plan.keep[units].all()]

    def _wanted(self, op: Op, func: Any, args: Any, kwargs: Any) -> tuple[int, list[Any]] | None:
        """The dimension and the sizes of a resize, unless the call is right as it is."""
        kind = KINDS[op.name]
        if kind == "cat":
            layer = self._joins[op.key]
            assert layer.join is not None
            states = self.plan.states_of(layer)
            return layer.join.dim, [at for at, state in enumerate(states) if state != "cut"]
        x, dims = args[0], self._changed_dims(op)
        shapes = [kept_shape(self.plan, value) for value in op.outputs]
        if kind in ("reshape", "expand"):
            pairs = zip(given_shape(args, kwargs), shapes[0], strict=True)
            sizes = [None if given in (-1, size) else size for given, size in pairs]
            return (dims[0], sizes) if any(sizes) else None
        if kind == "split":
            dim = op.arg(2, "dim", 0) % x.ndim
            with suppress(RuntimeError):
                if [list(part.shape) for part in func(*args, **kwargs)] == shapes:
                    return None
            return dim, [shape[dim] for shape in shapes]
        for dim in dims:
            old = _window(op.name, op.args, op.kwargs, x.ndim, dim)
            new = _window(op.name, args, kwargs, x.ndim, dim)
            kept = self.plan.keep[self.plan.network.axes(op.inputs[0])[dim]]
            bounds = [int(kept[:end].sum()) for end in old.indices(len(kept))[:2]]
            overruns = op.name == "narrow" and (new.stop or 0) > x.shape[dim]
            if overruns or list(new.indices(x.shape[dim])[:2]) != bounds:
                return dim, bounds
        return None


def _window(name: str, args: Any, kwargs: Any, ndim: int, dim: int) -> slice:
    """What a call of `getitem` or `narrow` takes along `dim`."""
    if name == "narrow":
        given = dict(zip(["input", "dim", "start", "length"], args, strict=False)) | kwargs
        end = given["start"] + given["length"]
        return slice(given["start"], end or None) if given["dim"] % ndim == dim else slice(None)
    items = [item for item in basic_index(args[1], ndim) or [] if item is not None]
    return items[dim] if items else slice(None)
