"""`nn.MultiheadAttention` as four linear layers, so that its heads need not fill its width."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.space.thin_layers import linear


def can_unpack(module: nn.Module) -> bool:
    if type(module) is not nn.MultiheadAttention or "forward" in vars(module):
        return False
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return not has_hooks and module.bias_k is None and not module.add_zero_attn


class UnpackedAttention(nn.Module):
    """Takes the arguments of `nn.MultiheadAttention`, and gives its results."""

    in_proj_bias, _qkv_same_embed_dim = None, False
    """These keep a subclass of `nn.TransformerEncoderLayer` off the fused path."""

    def __init__(self, packed: nn.MultiheadAttention) -> None:
        super().__init__()
        self.num_heads, self.head_dim = packed.num_heads, packed.head_dim
        self.dropout, self.batch_first = float(packed.dropout), packed.batch_first
        apart = packed.q_proj_weight, packed.k_proj_weight, packed.v_proj_weight
        weights = apart if packed.in_proj_weight is None else _thirds(packed.in_proj_weight)
        biases = [None] * 3 if packed.in_proj_bias is None else _thirds(packed.in_proj_bias)
        self.q_proj, self.k_proj, self.v_proj = map(linear, weights, biases)
        self.out_proj = linear(packed.out_proj.weight, packed.out_proj.bias)
        self.train(packed.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """`is_causal` is only a hint that `attn_mask` is."""
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal needs the causal attn_mask too.")
        is_batched = query.ndim == 3
        q, k = self._by_head(self.q_proj(query)), self._by_head(self.k_proj(key))
        v = self._by_head(self.v_proj(value))
        mask = None if attn_mask is None else _additive(attn_mask, q)
        if mask is not None and mask.ndim == 3:
            mask = mask.reshape(q.shape[0], -1, q.shape[2], k.shape[2])
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q).unsqueeze(-2).unsqueeze(-2)
            mask = padding if mask is None else mask + padding
        dropout = self.dropout if self.training else 0.0
        weights: Tensor | None = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(2, 3)
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = functional.dropout(weights, dropout) if dropout > 0 else weights
            x = weights @ v
            weights = weights.mean(1, keepdim=True)[:, 0] if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        else:
            x = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        x = x.transpose(1, 2).flatten(2)
        x = x[0] if not is_batched else x if self.batch_first else x.transpose(0, 1)
        return self.out_proj(x), weights

    def _by_head(self, x: Tensor) -> Tensor:
        """To (batch, heads, length, width of a head)."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.reshape(x.shape[0], x.shape[1], self.num_heads, self.head_dim).transpose(1, 2)


def _thirds(packed: Tensor) -> list[Tensor]:
    return [nn.Parameter(part, packed.requires_grad) for part in packed.detach().chunk(3)]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


class UnfusedEncoderLayer(nn.TransformerEncoderLayer):
    """Without the fused path, which reads an attention's packed weights."""

    zeroes_padding: bool
    """In eval mode, at the ends of sequences, as an encoder's nested tensors did. A plain sum over
    the positions relies on that."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        x = self.norm1(src) if self.norm_first else src
        x = src + self._sa_block(x, src_mask, src_key_padding_mask, is_causal)
        if self.norm_first:
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(x)
        x = self.norm2(x + self._ff_block(x))
        zeroes = self.zeroes_padding and not self.training and src_mask is None and x.ndim == 3
        if zeroes and src_key_padding_mask is not None:
            padding = src_key_padding_mask != 0
            is_at_ends = ~(padding[:, :-1] & ~padding[:, 1:]).any()
            x = x.masked_fill((padding & is_at_ends).unsqueeze(2), 0.0)
        return x


def leave_fused_paths(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.TransformerEncoderLayer and _is_unpacked(layer):
            layer.__class__ = UnfusedEncoderLayer
            vars(layer)["zeroes_padding"] = False
            # TorchScript compiles the encoder's look at these, though it never runs.
            vars(layer.self_attn).update(in_proj_weight=torch.empty(0), in_proj_bias=torch.empty(0))
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and _is_unpacked(encoder):
            if encoder.use_nested_tensor:
                vars(encoder.layers[-1])["zeroes_padding"] = True
            encoder.use_nested_tensor = False


def _is_unpacked(module: nn.Module) -> bool:
    return any(isinstance(each, UnpackedAttention) for each in module.modules())
