"""Token merging (ToMe; Bolya et al., 2023) in a transformer encoder whose code is left as it is.

After the residual sum of some attentions, the tokens (batch, n, width) whose keys are most alike
are averaged. Later attentions add the log of each token's size to its scores, and a mean over the
tokens weighs them by it. So a merged token counts as all that it stands for.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.errors import DenseNASError
from densenas.graph.sized_calls import WrappedMethod
from densenas.graph.tape import FunctionMode

ALL = 100
"""As a percentage to merge: only the prefix goes on, since nothing reads the other tokens."""
_ATTENTION_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def merged(x: Tensor, sizes: Tensor, keys: Tensor, percent: int) -> tuple[Tensor, Tensor]:
    """Bipartite soft matching: the even tokens that are most like an odd one are merged into it.

    `x` is (batch, n, width), `sizes` (batch, n, 1) and `keys` (batch, n, any). Rows move by a plain
    gather and a small product, since runtimes scatter and gather single elements slowly.
    """
    keys, count = functional.normalize(keys.detach().float(), dim=-1), x.shape[1] * percent // 100
    likeness, partners = (keys[:, ::2] @ keys[:, 1::2].transpose(1, 2)).max(-1)
    order = likeness.argsort(dim=-1, descending=True)
    partners = partners.gather(1, order[:, :count])
    rows = 2 * order + x.shape[1] * torch.arange(x.shape[0], device=x.device)[:, None]
    going, staying = rows[:, :count], rows[:, count:]

    def taken(values: Tensor, at: Tensor) -> Tensor:
        return functional.embedding(at, values.flatten(0, 1))

    odd, odd_sizes = x[:, 1::2], sizes[:, 1::2]
    is_partner = torch.arange(odd.shape[1], device=x.device)[:, None] == partners[:, None]
    weights = is_partner.to(sizes.dtype) * taken(sizes, going).transpose(1, 2)
    totals = odd_sizes + weights.sum(-1, keepdim=True)
    odd = odd * (odd_sizes / totals) + (weights / totals) @ taken(x, going)
    return torch.cat([taken(x, staying), odd], 1), torch.cat([taken(sizes, staying), totals], 1)


class Merging(FunctionMode):
    """One run of `model`.

    Args:
        percents: by the path of an attention's output layer, how many tokens go after its sum.
        prefix: so many first tokens, such as a class token, are never merged.
    """

    leaves_inference_mode = False

    def __init__(self, model: nn.Module, percents: Mapping[str, int], prefix: int) -> None:
        super().__init__()
        self.percents = {id(model.get_submodule(at).weight): n for at, n in percents.items()}
        self.prefix, self.due = prefix, 0
        self.keys: Any = None
        """Of the last attention: (batch, heads, n, width of a head)."""
        self.sizes: Tensor | None = None
        self._operand: Any = None
        """The right side of the last product by head, which before a softmax is the keys."""
        self._logs: tuple[Tensor, Tensor] | None = None

    def intercept(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name == "scaled_dot_product_attention":
            return self._attention(dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs)
        if name == "linear":
            self.due = self.percents.get(id(args[1] if args[1:] else kwargs["weight"]), 0)
        elif name == "matmul" and args[1].ndim == 4:
            self._operand = args[1]
        elif name == "softmax" and args[0].ndim == 4 and self._operand is not None:
            self.keys = self._operand.transpose(2, 3)
            if self.sizes is not None:
                args = args[0] + self._log_sizes(args[0], -1), *args[1:]
        elif name == "mean" and self.sizes is not None and args[0].ndim == 3:
            if (args[1] if args[1:] else kwargs.get("dim")) in (1, -2, (1,), [1]):
                sizes = self.sizes[:, -args[0].shape[1] :]
                return func(args[0] * sizes, *args[1:], **kwargs) / func(sizes, *args[1:], **kwargs)
        elif self.due and name in ("add", "iadd") and all(getattr(x, "ndim", 0) == 3 for x in args):
            percent, self.due = self.due, 0
            return self.merge(func(*args, **kwargs), percent)
        return func(*args, **kwargs)

    def merge(self, x: Tensor, percent: int) -> Tensor:
        first = self.prefix
        if percent == ALL:
            self.sizes = None
            return x[:, :first]
        sizes = torch.ones_like(x[..., :1]) if self.sizes is None else self.sizes
        rest, grown = merged(x[:, first:], sizes[:, first:], self.keys.sum(1)[:, first:], percent)
        self.sizes = torch.cat([sizes[:, :first], grown], 1) if first else grown
        return torch.cat([x[:, :first], rest], 1) if first else rest

    def _attention(self, given: dict[str, Any]) -> Tensor:
        self.keys = given["key"]
        if self.sizes is not None:
            if given.get("attn_mask") is not None or given.get("is_causal"):
                raise DenseNASError("This model merges tokens, so its attention takes no mask.")
            given["attn_mask"] = self._log_sizes(self.keys, -2)
        return functional.scaled_dot_product_attention(**given)

    def _log_sizes(self, like: Tensor, dim: int) -> Tensor:
        """(batch, 1, 1, `like`'s size along `dim`): attention that pools may omit the prefix."""
        assert self.sizes is not None
        if self._logs is None or self._logs[0] is not self.sizes:
            self._logs = self.sizes, self.sizes.log().transpose(1, 2)[:, None]
        return self._logs[1][..., -like.shape[dim] :].to(like.dtype)


class MergingForward(WrappedMethod):
    """Stands in for a model's `forward`. Its other methods still give every token."""

    def __init__(self, model: nn.Module, percents: Mapping[str, int], prefix: int) -> None:
        super().__init__(model, "forward")
        self.percents, self.prefix = dict(percents), prefix

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it loses track of the state of a run
            return torch.compiler.disable(self._run_merging)(*args, **kwargs)
        return self._run_merging(*args, **kwargs)

    def _run_merging(self, *args: Any, **kwargs: Any) -> Any:
        with Merging(self.module, self.percents, self.prefix):
            return self.run(*args, **kwargs)


def merges_tokens(model: nn.Module) -> bool:
    return any(isinstance(vars(each).get("forward"), MergingForward) for each in model.modules())


@contextmanager
def unmerged(model: nn.Module) -> Iterator[None]:
    """Meanwhile `model` keeps all its tokens."""
    if not isinstance(merging := vars(model).get("forward"), MergingForward):
        yield
        return
    del vars(model)["forward"]
    vars(model).update({"forward": merging.inner} if merging.inner else {})
    try:
        yield
    finally:
        vars(model)["forward"] = merging
