"""Merging an encoder's tokens (ToMe; Bolya et al., 2023), at the places and rates that lose least.

With u = −log(the share of tokens left), a merge that takes u from a to b loses c·(b² − a²): the
easy pairs go first. One trial at each site measures its c, which falls steeply with depth.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from densenas.graph.layer import Layer
from densenas.graph.token_merging import ALL
from densenas.shrinking.cost.prices import Prices
from densenas.shrinking.search.greedy import GreedySearch
from densenas.shrinking.search.move import Move, MoveOptions, Offer
from densenas.shrinking.search.plan import Plan

TRIAL, MOST = 30, 45
"""Percentages. Near a half every even token must go, whether or not it has a match."""
FIRST_STEPS, STEPS = (20, 10), (5, 2, 1)
"""The largest that does not overshoot is offered. Few large merges run faster than many small."""
MERGE_COPIES = 10
"""A merge's many small operations take as long as the layer before them and so many copies of the
tokens, in ONNX Runtime."""


@dataclass(frozen=True)
class Tokens(Move):
    """In the form of an attention's output layer, after whose sum the tokens merge."""

    name, order, changes_weights = "tokens", 60, False

    percent: int

    @property
    def kept_tokens(self) -> float:
        return max(1 - self.percent / 100, 0.01)

    @classmethod
    def _sites(cls, plan: Plan, options: MoveOptions) -> list[Layer]:
        """A dropped attention has no keys to match by."""
        sites = plan.network.encoder.sites if plan.network.encoder else []
        return [x for x in sites if x.name not in options.barred and not plan.reads_nothing(x)]

    @classmethod
    def _most(cls, plan: Plan, site: Layer) -> int:
        encoder = plan.network.encoder
        return ALL if encoder and encoder.ends_in_prefix and site is encoder.sites[-1] else MOST

    @classmethod
    def offers(cls, search: GreedySearch) -> Iterator[Offer]:
        plan, prices = search.plan, search.prices
        if not prices.follow_tokens or not (sites := cls._sites(plan, search.options)):
            return
        cost, rates = prices.total(plan), cls._rates(search, sites)
        for site in sites:
            now, most = (plan.form(site).get(cls) or cls(0)).percent, cls._most(plan, site)
            steps = [ALL] if most == ALL else STEPS if now else FIRST_STEPS
            offer = None
            for move in (cls(now + step) for step in steps if now + step <= most):
                (after := plan.copy()).make(site, move)
                saving = cost - prices.total(after) - (0 if now else cls._price(search, site))
                loss = rates @ np.diff(_depths(after) - _depths(plan)) if most < ALL else 0
                offer = Offer(max(loss, 1e-30), saving, [site], partial(plan.make, site, move))
                if not search.overshoots(saving):
                    break
            yield from [offer] if offer else []

    @classmethod
    def _price(cls, search: GreedySearch, site: Layer) -> float:
        values = site.rows * search.shapes[site].outputs * search.shapes[site].tokens
        return search.price(site) + MERGE_COPIES * values * search.prices.per_value

    @classmethod
    def _rates(cls, search: GreedySearch, sites: list[Layer]) -> np.ndarray:
        """The c of each site of the encoder."""
        assert search.network.encoder is not None
        rates = []
        for site in search.network.encoder.sites:
            (trial := Plan.dense(search.network)).make(site, cls(TRIAL))
            is_tried = site in sites and cls._most(trial, site) < ALL
            rates.append(search.options.trial_loss(trial) if is_tried else 0)
        return np.nan_to_num(rates, posinf=1e30) / math.log(cls(TRIAL).kept_tokens) ** 2

    @classmethod
    def exhaust(cls, plan: Plan, prices: Prices, options: MoveOptions) -> None:
        for site in cls._sites(plan, options) if prices.follow_tokens else ():
            plan.make(site, cls(cls._most(plan, site)))

    def surgery(self, plan: Plan, layer: Layer) -> dict[str, Any]:
        assert plan.network.encoder is not None
        return {"merged": self.percent, "prefix": plan.network.encoder.prefix}


def _depths(plan: Plan) -> np.ndarray:
    """u², before the first site and after each."""
    return np.log(plan.token_shares()) ** 2
