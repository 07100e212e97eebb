"""Optimal Brain Surgeon (Hassibi and Stork, 1993), on a weight W of (outputs × features).

Removing the features S and refitting the rest adds tr(G · W_S · ((A⁻¹)_SS)⁻¹ · W_Sᵀ).
"""

import numpy as np
import torch
from torch import Tensor

from densenas.shrinking.calibration.memory import Offloaded, OffloadFile, release_free_memory
from densenas.shrinking.calibration.moments import cholesky, inverted
from densenas.shrinking.calibration.statistics import Statistics
from densenas.shrinking.importance.spectra import SPLIT_REFIT, split_whitened, tails


class Sensitivity:
    """What is known of a layer before any move. Searches share it."""

    def __init__(self, statistics: Statistics, file: OffloadFile) -> None:
        self.statistics, layer = statistics, statistics.layer
        self.inverses = list[Offloaded]()
        self.indices, whitened = list[np.ndarray](), list[Tensor]()
        self.means, self.scale = list[Tensor](), 1.0
        """The real loss over the estimated one, beside that of the other layers."""
        self.tails: dict[bool, np.ndarray] = {}
        """The loss of a low-rank factorisation by its rank from 0, plain and split."""
        may_split = layer.may_split and len(statistics.blocks) == 1
        while statistics.blocks:  # so that each covariance is freed as its inverse is made
            indices, mean, covariance = statistics.blocks.pop(0)
            weight = statistics.weighted(layer.matrix[..., indices])
            factor = cholesky(covariance)
            if may_split and len(indices) % layer.taps == 0:
                split, _ = split_whitened(weight[0], covariance[0], layer.taps, layer.kernel[-1])
                self.tails[True] = SPLIT_REFIT * tails(split)
            whitened.append(weight @ factor)
            self.inverses.append(file.put(inverted(factor)))
            self.means.append(mean)
            self.indices.append(indices.cpu().numpy())
            release_free_memory()
        self.energy = sum(float(block.square().sum()) for block in whitened)
        """The loss of reading nothing."""
        if layer.is_replaceable:
            self.tails[False] = tails(torch.cat(whitened, 2)[0])


class Surgeon:
    """Follows a layer as features leave it. A set of features is an array of their indices."""

    def __init__(self, sensitivity: Sensitivity) -> None:
        self.sensitivity, self.energy = sensitivity, sensitivity.energy
        statistics, matrix = sensitivity.statistics, sensitivity.statistics.layer.matrix
        weights = (statistics.weighted(matrix[..., indices]) for indices in sensitivity.indices)
        self._weights = [weight.mT.contiguous() for weight in weights]
        self.inverses = [read() for read in sensitivity.inverses]
        self.scale, self.cache = sensitivity.scale, dict[str, np.ndarray]()
        """Moves may keep losses in the cache, which is emptied when features leave."""
        self._places = []
        """For each block, where each feature is in it, or −1. The last entry stands for none."""
        for indices in sensitivity.indices:
            places = np.full(matrix.shape[2] + 1, -1)
            places[indices] = np.arange(len(indices))
            self._places.append(places)

    def losses(self, sets: np.ndarray) -> np.ndarray:
        """For each row of `sets`, which is padded with −1."""
        losses = np.zeros(len(sets))
        for block, places in enumerate(self._places):
            weight, inverse = self._weights[block], self.inverses[block]
            at = -np.sort(-places[sets], 1)
            used = np.flatnonzero(at[:, 0] >= 0)
            if not len(used):
                continue
            index = torch.from_numpy(at[used, : (at >= 0).sum(1).max()]).to(weight.device)
            real = index >= 0
            both = real[:, :, None] & real[:, None]
            corner = inverse[:, index[:, :, None], index[:, None]] * both
            corner.diagonal(dim1=2, dim2=3).add_(~real)
            rows = weight[:, index] * real[..., None]
            if index.shape[1] == 1:
                each = rows.square().sum(3)[..., 0] / corner[..., 0, 0].clamp_min(1e-30)
            else:
                solved = torch.linalg.solve_triangular(cholesky(corner), rows, upper=False)
                each = solved.square().sum((2, 3))
            losses[used] += each.sum(0).cpu().numpy()
        return losses

    def overlaps(self, features: np.ndarray) -> np.ndarray:
        """The squared partial correlation of each pair: how much of one only the other explains."""
        overlaps = np.zeros((len(features), len(features)))
        for inverse, places in zip(self.inverses, self._places, strict=True):
            inside = np.flatnonzero(places[features] >= 0)
            index = torch.from_numpy(places[features[inside]]).to(inverse.device)
            corner = inverse[:, index[:, None], index].cpu().double()
            scales = corner.diagonal(dim1=1, dim2=2).clamp_min(1e-300).rsqrt()
            shares = (corner * scales[:, None] * scales[..., None]).square().mean(0)
            overlaps[np.ix_(inside, inside)] = shares.numpy()
        return overlaps

    def keep(self, features: np.ndarray) -> None:
        """Removes what the mask `features` leaves out."""
        going = np.flatnonzero(~features)
        for block, places in enumerate(self._places):
            at = places[going]
            if not (at >= 0).any():
                continue
            places[going], self.cache = -1, {}
            weight, inverse = self._weights[block], self.inverses[block]
            index = torch.from_numpy(at[at >= 0]).to(weight.device)
            rows = inverse[:, index]
            factor = cholesky(rows[:, :, index])
            rows = torch.linalg.solve_triangular(factor, rows, upper=False)
            lost = torch.linalg.solve_triangular(factor, weight[:, index], upper=False)
            weight.baddbmm_(rows.mT, lost, alpha=-1)
            inverse.baddbmm_(rows.mT, rows, alpha=-1)
            self.energy = max(0.0, self.energy - float(lost.square().sum()))
