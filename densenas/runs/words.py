"""What the terminal and the report both say."""

CONTENDERS = {
    "searched": "the searched genotype",
    "dense": "every connection",
    "shuffled": "the same states at random",
    "alpha": "the same states, ranked by α",
    "narrow": "dense, made narrower",
    "thumb": "full from the last, else pointwise",
    "repaired": "searched, with no retraining",
    "inherited": "searched, from repaired weights",
    "dense-longer": "dense, for both stages' steps",
}


def amount(count: float, space: str = " ") -> str:
    """
    >>> amount(33_916), amount(7_752_499_200), amount(91.59e9)
    ('33,916', '7.75 G', '91.6 G')
    """
    for size, unit in [(1e12, "T"), (1e9, "G"), (1e6, "M")]:
        if count >= size:
            return f"{count / size:.{2 if count < 10 * size else 1}f}{space}{unit}"
    return f"{count:,.0f}"
