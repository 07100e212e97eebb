import pytest

from densenas import DenseNASError
from densenas.shrinking.budget import Budget
from densenas.shrinking.config import Rule


@pytest.mark.parametrize(
    ("typed", "limit", "shown"),
    [
        ("33%", 33_000, "33%"),
        (" 12.5 % ", 12_500, "12.5%"),
        (0.29, 29_000, "29%"),
        ("200K", 200_000, "200K"),
        ("1.5m", 1_500_000, "1.5M"),
        ("20,000", 20_000, "20K"),
        (34_086, 34_086, "34.086K"),
        ("2e4", 20_000, "20K"),
        ("20ms", 0.02, "20ms"),
    ],
)
def test_budgets_as_people_type_them(typed, limit, shown):
    budget = Budget.parse(typed)
    assert (budget.limit(100_000), str(budget)) == (limit, shown)
    assert Budget.parse(shown) == budget


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"budget": "33,5%"}, "not a budget"),
        ({"budget": "0,330"}, "not a budget"),
        ({"budget": "-5%"}, "not a budget"),
        ({"budget": "150%"}, "at most 100%"),
        ({"budget": "33%", "threshold": 0.1}, "not both"),
        ({"budget": "20ms"}, "needs the cost 'latency'"),
        ({"budget": "200K", "cost": "latency"}, "a share"),
        ({"budget": "33%", "runtime": "onnx"}, "go with the cost 'latency'"),
        ({"threshold": 0.1, "cost": "multi-adds"}, "goes with a budget"),
        ({"threshold": 10}, "less than or equal to 1"),
        ({"budgett": "33%"}, "Did you mean 'budget'"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(rule, message):
    with pytest.raises(DenseNASError, match=message):
        Rule(**rule)


def test_different_rules_have_different_folders():
    rules = [Rule(threshold=0.1), Rule(threshold=0.10000001), Rule(threshold=0.1, repair=False)]
    rules += [Rule(budget="50%", cost=cost) for cost in ("params", "multi-adds", "latency")]
    rules += [rules[-1].but(runtime="onnx"), rules[-1].but(input_size="64x64"), Rule(budget=50)]
    assert len({rule.name for rule in rules}) == len(rules)
