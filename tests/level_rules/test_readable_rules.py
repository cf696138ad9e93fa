import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import floodfan
from floodfan.level_rules.outcomes import compute_loss
from floodfan.level_rules.round_numbers import find_roundest

from .message_lookup import get_parameters
from .printed_rules import RuleInterpreter, translate_chinese


@pytest.fixture(
    params=[("rules", "lake"), ("reservoir_rules", "reservoir"), ("river_rules", "river")], ids=lambda pair: pair[1]
)
def rules_and_table(request):
    return tuple(map(request.getfixturevalue, request.param))


@pytest.mark.parametrize("language", ["english", "chinese"])
def test_printed_rules_give_every_forecast(rules_and_table, language):
    rules, table = rules_and_table
    sentences = rules.table[language].map(translate_chinese if language == "chinese" else str)
    actual = rules.validation.hindcast.set_index("issued").query("inputs_missing == 0 and suspect == 0")
    expected = (
        RuleInterpreter(table, rules.record.target, rules.verdict.notes).evaluate_rules(sentences).loc[actual.index]
    )
    assert len(actual) > 1000
    assert actual.rule.nunique() > 2
    np.testing.assert_allclose(actual[expected.columns], expected.clip(lower=0), rtol=1e-9, atol=1e-6)


def test_rules_are_within_size_limits_and_counts_match_text(rules_and_table):
    rules, _ = rules_and_table
    table = rules.table
    premises = table.english.str.extract(r"[Ii]f (.+), the ")[0].fillna("")
    bound_counts = premises.str.count("[>≤]|it is (?!January)|(?:to|is) (?!December)[A-Z]\\w+(?= and|$)")
    assert len(table) <= 12
    assert list(table.condition_count) == list(bound_counts)
    assert table.condition_count.max() <= 3
    assert table.term_count.max() == 2
    assert table.english.str.len().max() <= 320


def test_outcomes_have_two_significant_digits_at_most(rules_and_table):
    rules, _ = rules_and_table
    outcomes = rules.table.english.str.partition(" by ")[2].str.replace(r"\(\w+ − [^)]+\)", "", regex=True)
    numbers = re.findall(r"\d[\d.]*", " ".join(outcomes))
    assert max(len(number.replace(".", "").strip("0")) for number in numbers) == 2


def test_many_rules_still_have_three_conditions_at_most():
    rng = np.random.default_rng(0)
    switches = rng.integers(0, 2, (4000, 5))
    changes = rng.normal(0, 1, 32)[switches @ 2 ** np.arange(5)] + rng.normal(0, 0.01, len(switches))
    table = pd.DataFrame(np.array(["on", "off"])[switches], pd.date_range("2000", periods=len(switches)), list("vwxyz"))
    table = table.add_prefix("gate_").assign(level_m=np.r_[0, changes[:-1]].cumsum() + 1000)
    rules = floodfan.rules(table, lead="1d", classes=[1000], until=table.index[3800], max_rules=32)
    assert len(rules.table) > 15
    assert rules.table.condition_count.max() == 3


def test_hit_rates_are_those_of_validation_cases(rules):
    cases = rules.validation.hindcast.dropna(subset="observed").query("rule == 2")
    row = rules.table.iloc[1]
    assert cases.issued.min() > rules.record.times[-1]
    assert row.validation_cases == len(cases)
    assert row.hit_rate == pytest.approx(((cases.q05 <= cases.observed) & (cases.observed <= cases.q95)).mean())
    forecast_classes, observed_classes = (np.digitize(cases[name], [3.2, 3.5, 3.8]) for name in ("q50", "observed"))
    assert row.class_hit_rate == pytest.approx((forecast_classes == observed_classes).mean())


def test_refit_on_whole_record_keeps_conditions_and_their_hit_rates(fit_lake_rules, lake):
    refitted = fit_lake_rules(lake[:"1999"], until=None)
    holdout = fit_lake_rules(lake[:"1999"], until=refitted.validation.hindcast.issued[0] - pd.Timedelta(days=1))
    assert len(refitted.table) > 1
    assert refitted.predictor.rules.paths == holdout.predictor.rules.paths
    assert list(refitted.table.hit_rate) == list(holdout.table.hit_rate)
    assert refitted.table.cases.sum() == len(lake[:"1999"]) - 3


@pytest.mark.parametrize("tree", ["readable", "model"])
def test_interval_holds_in_high_water_and_beyond_training_range(river, river_rules, tree):
    rules = (
        river_rules
        if tree == "readable"
        else floodfan.rules(river, lead="1d", classes=[245], until="1958-09-30", tree=tree)
    )
    cases = rules.validation.hindcast.dropna(subset="observed")
    is_covered = cases.observed.between(cases.q05, cases.q95)
    assert is_covered[cases.now >= 245].mean() > 0.85
    assert is_covered[cases.now > rules.record.level.max()].mean() > 0.75
    assert 0.87 < is_covered.mean() < 0.94


def test_high_water_formula_is_not_biased_toward_that_of_low_water(river):
    rules = floodfan.rules(river, lead="7d", classes=[245], until="1958-09-30")
    cases = rules.validation.scored_cases.query("now >= 245")
    assert cases.observed.between(cases.q05, cases.q95).mean() > 0.85


def test_readability_cost_is_relative_to_model_tree_on_same_cases(rules, fit_lake_rules):
    scores = rules.validation.scores.iloc[-1]
    model_rules = fit_lake_rules(tree="model")
    assert scores.model_tree_rules == len(model_rules.table)
    expected_ratio = scores.rps / model_rules.validation.scores.rps[1]
    assert get_parameters(rules.verdict.details, "level_rules.readability_cost")["rps_ratio"] == expected_ratio


def test_loss_is_kernel_score_of_each_case():
    rng = np.random.default_rng(3)
    scales = rng.uniform(1, 5, 40)
    errors = scales * rng.standard_t(3, 40)
    members = np.outer(scales, errors / scales)
    distances = abs(members - errors[:, None]).mean(axis=1)
    spreads = abs(members[:, None] - members[:, :, None]).mean(axis=(1, 2))
    assert compute_loss(errors, scales) == pytest.approx((2 * distances / np.sqrt(spreads)).sum())


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(-0.3, 7, 0), (3.42, 3.61, 3.5), (47, 61, 50), (1158.6, 1159.3, 1159), (-0.034, -0.021, -0.03), (0, 0.2, 0)],
)
def test_roundest_number(low, high, expected):
    assert find_roundest(low, high) == expected


@settings(derandomize=True, max_examples=200)
@given(st.floats(-1e10, 1e10), st.floats(1e-12, 10))
def test_roundest_number_is_within_interval(low, relative_width):
    high = low + relative_width * max(abs(low), 1e-6)
    assert low <= find_roundest(low, high) < high
