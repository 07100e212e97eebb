"""What a low-rank factorisation loses, and which directions of a layer's features it should read.

A plain one is the kernel to `rank` channels and then a 1×1. A split one is the kernel without its
last side, such as 3×1, and then that side, 1×3 (Jaderberg et al., 2014). Weights here are
(outputs, features), already multiplied by the root of G.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from densenas.shrinking.calibration.moments import cholesky, gram, inverted

SPLIT_REFIT = 0.85
"""Refitting the second half to the true covariance leaves about this share of a split's tail."""


def tails(whitened: Tensor) -> np.ndarray:
    """The sum of the squared singular values beyond each rank, from 0."""
    square = gram((whitened if len(whitened) > whitened.shape[1] else whitened.T)[None])[0]
    values = torch.linalg.eigvalsh(square.cpu()).clamp_min(0).double().numpy()
    return np.append(values.cumsum()[::-1], 0)


def directions(whitened: Tensor, rank: int) -> Tensor:
    """The first right singular vectors, as columns."""
    is_wide = len(whitened) <= whitened.shape[1]
    square = gram((whitened.T if is_wide else whitened)[None])[0]
    vectors = torch.linalg.eigh(square.cpu())[1][:, -rank:].to(square.device)
    return functional.normalize(whitened.T @ vectors, dim=0, eps=1e-30) if is_wide else vectors


def by_side(features: Tensor, taps: int, side: int) -> Tensor:
    """From (..., features) to (..., the last side's taps, the other taps × channels)."""
    return features.unflatten(-1, (taps // side, side, -1)).transpose(-3, -2).flatten(-2)


def split_whitened(
    weight: Tensor, covariance: Tensor, taps: int, side: int
) -> tuple[Tensor, Tensor]:
    """The weight as (outputs × last side, the rest), whitened, and the factor of the rest.

    It takes the covariance for a Kronecker product of one along the last side and one of the rest.
    """
    blocks = covariance.view(taps // side, side, -1, taps // side, side, len(covariance) // taps)
    rest = blocks.diagonal(dim1=1, dim2=4).mean(-1).flatten(2).flatten(0, 1)
    factor = cholesky(rest)
    inverse = inverted(factor).view(taps // side, -1, taps // side, blocks.shape[-1])
    along = [[(blocks[:, a, :, :, b] * inverse).sum() for b in range(side)] for a in range(side)]
    root = cholesky(torch.stack([torch.stack(row) for row in along]) / len(rest))
    return (root.T @ by_side(weight, taps, side)).flatten(0, 1) @ factor, factor
