from dataclasses import replace
from datetime import date
from itertools import compress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error

import floodfan
from floodfan.domain.basin_config import BasinConfig
from floodfan.level_rules.config import TREE_FORMS
from floodfan.level_rules.features import SCHEME_FEATURE_KINDS

from .message_lookup import get_parameters


def list_used_features(rules):
    return list(compress(rules.predictor.features, rules.predictor.rules.used_feature_mask))


def test_default_rules_beat_references_and_class_tree(rules, fit_lake_rules):
    scores = rules.validation.scores.iloc[-1]
    assert scores.first_issued == pd.Timestamp("2004-01-01")
    assert scores.rps < 0.95 * scores.past_changes_rps < scores.persistence_rps
    assert scores.rps < 0.8 * fit_lake_rules(tree="class").validation.scores.iloc[-1].rps


def test_default_rules_have_calibrated_intervals(rules):
    scores = rules.validation.scores.iloc[-1]
    assert 0.86 < scores.coverage_90 < 0.94
    assert scores.high_coverage_90 > 0.8


@pytest.mark.parametrize("options", [{"tree": "best"}, {"criterion": "gini"}], ids=str)
def test_best_compares_all_forms_within_max_rules(fit_lake_rules, lake, options):
    rules = fit_lake_rules(lake["2001":"2004"], **options)
    assert set(rules.candidates.tree) == set(TREE_FORMS)
    assert rules.candidates.max_rules.max() == 20


def test_scores_match_hindcast(rules, lake):
    hindcast = rules.validation.hindcast.dropna(subset="observed")
    np.testing.assert_array_equal(hindcast.observed, lake.level_m[hindcast.valid])
    probabilities = hindcast[["p0", "p1", "p2", "p3"]].to_numpy()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    is_below = hindcast.observed.to_numpy()[:, None] < [3.2, 3.5, 3.8]
    expected_rps = ((probabilities.cumsum(axis=1)[:, :3] - is_below) ** 2).sum(axis=1).mean()
    assert rules.validation.scores.rps[1] == pytest.approx(expected_rps)
    confusion = rules.validation.confusion.set_index(["period", "forecaster", "observed"])
    expected_misses = ((hindcast.observed >= 3.8) & (hindcast.now < 3.8)).sum()
    assert confusion.loc["validation", "persistence", 3].misses == expected_misses


def test_rules_and_hindcast_are_independent_of_later_data_and_thread_count(lake, fit_lake_rules, set_thread_count):
    rng = np.random.default_rng(1)
    table = lake.assign(temp_c=rng.normal(15, 9, len(lake)).round(1)).mask(rng.random((len(lake), 3)) < 0.03)
    expected = fit_lake_rules(table)
    assert expected.validation.hindcast.inputs_missing.any()
    set_thread_count(1)
    actual = fit_lake_rules(pd.concat([table[:"2004-06-30"], table["2004-07-01":"2004-07-09"] * [3, 3, -1]]))
    assert list(actual.table.english) == list(expected.table.english)
    hindcasts = [rules.validation.hindcast.query("valid < '2004-07-01'") for rules in (actual, expected)]
    pd.testing.assert_frame_equal(*hindcasts, check_exact=True)


def test_without_later_data_holdout_fit_is_validated_and_rules_are_refitted(fit_lake_rules):
    rules = fit_lake_rules(until=None, tree="model")
    first_issue_time = rules.validation.hindcast.issued[0]
    assert first_issue_time.year == 2004
    assert rules.record.times[-1] == pd.Timestamp("2010-12-31")
    assert "level_rules.holdout_validated_on" in list_codes(rules.verdict.details)
    holdout_rules = fit_lake_rules(until=first_issue_time - pd.Timedelta(days=1), tree="model")
    pd.testing.assert_frame_equal(rules.validation.hindcast, holdout_rules.validation.hindcast)


def test_informative_columns_are_used_and_others_are_reported(lake, fit_lake_rules):
    rng = np.random.default_rng(2)
    gate = rng.choice(["开", "关", ""], len(lake), p=[0.45, 0.5, 0.05])
    inflow_m3s = rng.normal(0, 50, len(lake)).round()
    effect_m = pd.Series(0.002 * inflow_m3s - 0.3 * (gate == "开"), lake.index).shift(3)
    columns = {"闸门": gate, "upstream_m3s": inflow_m3s, "序号": range(len(lake)), "empty": np.nan, "站名": "甲"}
    rules = fit_lake_rules(lake.assign(level_m=lake.level_m + effect_m, **columns))
    assert "“闸门” is “关”" in str(rules)
    assert "m³/s of “upstream_m3s”" in str(rules)
    assert get_parameters(rules.verdict.notes, "level_rules.columns_unused")["columns"] == ("empty", "序号")


def test_known_future_rain_reduces_error_and_is_reported(rules, known_rain_rules):
    assert known_rain_rules.validation.scores.crps[1] < 0.7 * rules.validation.scores.crps[1]
    assert "ahead" in {feature.kind for feature in list_used_features(known_rain_rules)}
    assert "level_rules.scores_assume_known_rain" in list_codes(known_rain_rules.verdict.cautions)
    assert "reports.known" in list_codes(known_rain_rules.verdict.details)


def test_future_rain_is_no_feature_by_default(rules):
    assert "ahead" not in {feature.kind for feature in rules.predictor.features}
    assert "reports.unknown" in list_codes(rules.verdict.details)


def test_scheme_improves_flow_rules_and_is_saved_with_them(table, scheme, rising_time, tmp_path):
    options = {"lead": "12h", "classes": [10, 30], "until": "2003-12-31 18:00", "tree": "model", "rain": "observed"}
    without_scheme = floodfan.rules(table, **options)
    with_scheme = floodfan.rules(table, **options, scheme=scheme)
    assert with_scheme.validation.scores.crps[1] < 0.8 * without_scheme.validation.scores.crps[1]
    assert any(feature.kind in SCHEME_FEATURE_KINDS for feature in list_used_features(with_scheme))
    assert with_scheme.validation.hindcast.q05.min() >= 0

    with_scheme.save(tmp_path)
    forecast = floodfan.load(tmp_path).forecast(table["2004":], at=rising_time, rain="observed")
    assert forecast.table.q50[0] == with_scheme.validation.hindcast.set_index("issued").q50[rising_time]
    without_scheme.save(tmp_path)
    assert not list(tmp_path.glob("*scheme*"))


def test_scheme_that_overlaps_validation_period_is_rejected(table, scheme):
    with raises_input_error("level_rules.scheme_overlaps_validation", validation_start=pd.Timestamp("2003-07-01")):
        floodfan.rules(table, lead="12h", classes=[10, 30], until="2003-06-30", scheme=scheme)


def test_scheme_with_subbasins_is_rejected(table, stored_scheme):
    config = BasinConfig(subbasins=[{"name": name, "area_km2": 150, "weights": {name: 1}} for name in "AB"])
    scheme = SimpleNamespace(record=replace(stored_scheme.record, config=config))
    with raises_input_error("level_rules.scheme_has_subbasins"):
        floodfan.rules(table, lead="12h", classes=[10, 30], until="2003-12-31 18:00", scheme=scheme)


def test_refit_on_same_record_matches_every_rule(rules, fit_lake_rules):
    changes = fit_lake_rules(earlier=rules).changes
    assert changes.matched_rules == [[number, number] for number in rules.table.rule]
    assert changes.class_change_fraction == 0


def test_refit_on_longer_record_reports_changes_after_reloading(rules, fit_lake_rules, tmp_path):
    fit_lake_rules(until="2008-12-31", earlier=rules).save(tmp_path)
    refitted = floodfan.load(tmp_path)
    assert refitted.changes.new_case_count == 1825
    assert 0 < refitted.changes.class_change_fraction < 0.05
    period = get_parameters(refitted.verdict.details, "level_rules.earlier_rules")["period"]
    assert period.parameters == {"first": date(1991, 1, 1), "last": date(2003, 12, 31)}


def test_earlier_rules_with_other_lead_time_are_not_compared(rules, fit_lake_rules):
    refitted = fit_lake_rules(lead="2d", earlier=rules, tree="rise")
    assert refitted.changes is None
    assert refitted.verdict.notes[-1].code == "level_rules.earlier_rules_not_comparable"


def test_entry_errors_are_excluded_from_fit_and_scores(lake, fit_lake_rules):
    table = lake.copy()
    table.loc[["1996-03-03", "1999-11-11", "1999-11-12", "2006-01-01"], "level_m"] = 31.2, 0, 0, 30
    rules = fit_lake_rules(table, tree="rise")
    expected_range = lake.level_m[:"2003"].agg(["min", "max"]).tolist()
    assert rules.predictor.training_ranges.feature_ranges[:, 0] == pytest.approx(expected_range)
    notes = rules.verdict.notes
    assert get_parameters(notes, "level_rules.spikes_not_scored") == {"time": date(2006, 1, 1), "case_count": 2}
    assert {31.2, date(1996, 3, 3)} <= set(get_parameters(notes, "records.level_spikes").values())


@pytest.mark.parametrize("datum_m", [-20, 4500])
def test_hindcast_is_invariant_to_datum(lake, fit_lake_rules, rules, datum_m):
    table = lake.assign(level_m=(lake.level_m + datum_m).round(2))
    shifted = fit_lake_rules(table, classes=np.array([3.2, 3.5, 3.8]) + datum_m)
    np.testing.assert_allclose(shifted.validation.hindcast.q95 - datum_m, rules.validation.hindcast.q95, atol=1e-3)


def test_daily_level_with_subdaily_rain_is_counted_in_days(table):
    data = table[["rain_mm"]].assign(level_m=np.sqrt(table.flow_m3s).where(table.index.hour == 6))
    rules = floodfan.rules(data[:"2003-12-31"], lead="1天", classes=[4], until="2002-06-30")
    assert rules.validation.scores.days[1] == 548
    assert "level_rules.weakness_short_validation" not in list_codes(rules.verdict.cautions)


@pytest.mark.parametrize(("unit", "unit_length_m"), [("cm", 0.01), ("ft", 0.3048)])
def test_limits_in_source_unit_of_converted_level_are_rejected(lake, fit_lake_rules, unit, unit_length_m):
    table = lake[["rain_mm"]].assign(**{f"level_{unit}": lake.level_m / unit_length_m})
    with raises_input_error("level_rules.limits_in_source_unit", unit=unit):
        fit_lake_rules(table, classes=[3.5 / unit_length_m, 3.8 / unit_length_m])
    assert fit_lake_rules(table, classes=[3.5, 3.8]).rule_support.ended_in_1.sum() > 0


def test_single_class_gives_rules_on_change_with_caution(fit_lake_rules):
    rules = fit_lake_rules(classes=[9])
    assert rules.predictor.rules.predicts_change
    assert rules.verdict.headline.code == "level_rules.headline_weak"
    assert rules.verdict.cautions[-1].code == "level_rules.class_absent_from_training"
    assert rules.verdict.cautions[-1].parameters["range"].code == "level_rules.class_at_or_above"


def test_floods_less_than_a_week_apart_count_as_one(lake, fit_lake_rules):
    """The level is 5 m for ten days of each of 13 years, and once for three more days after a gap of three."""
    is_flood = (lake.index.month == 7) & (lake.index.day <= 10)
    table = lake.assign(level_m=lake.level_m.clip(upper=3.4).mask(is_flood, 5.0))
    table.loc["1995-07-14":"1995-07-16", "level_m"] = 5.0
    support = fit_lake_rules(table, classes=[4], tree="class").rule_support
    assert support.floods.max() == 13
    assert support.ended_in_1.sum() == 133
    assert support.cases.sum() == len(table[:"2003-12-31"]) - 3


@pytest.mark.parametrize(
    ("options", "expected_code"),
    [
        ({"classes": [3.8, 3.5]}, "level_rules.limits_not_increasing"),
        ({"classes": range(10)}, "level_rules.limit_count_invalid"),
        ({"classes": "3.5m"}, "level_rules.numbers_invalid"),
        ({"classes": [9], "tree": "class"}, "level_rules.single_class"),
        ({"classes": [103.5, 103.8]}, "level_rules.limits_far_from_record"),
        ({"names": "low,high"}, "level_rules.class_names_invalid"),
        ({"lead": "36h"}, "records.duration_off_step"),
        ({"lead": "400d"}, "level_rules.record_too_short"),
        ({"until": "1991-06-01"}, "level_rules.record_too_short"),
        ({"tree": "cart"}, "level_rules.tree_invalid"),
        ({"rain": "none"}, "level_rules.future_rain_invalid"),
        ({"language": "fr"}, "level_rules.language_invalid"),
        ({"criterion": "chi2", "tree": "model"}, "trees.criterion_invalid"),
        ({"max_rules": 2}, "level_rules.max_rules_invalid"),
        ({"target": "stage"}, "records.target_missing"),
    ],
)
def test_invalid_option_is_rejected(fit_lake_rules, options, expected_code):
    with raises_input_error(expected_code):
        fit_lake_rules(**options)


@pytest.mark.parametrize(
    ("column", "value", "expected_code"),
    [
        ("level_m", np.nan, ("level_rules.column_empty", "records.column_empty")),
        ("rain_mm", np.nan, ("level_rules.column_empty", "records.column_empty")),
        ("level_m", 3.0, "level_rules.target_constant"),
    ],
)
def test_empty_or_constant_column_is_rejected(lake, fit_lake_rules, column, value, expected_code):
    with raises_input_error(expected_code, column=column):
        fit_lake_rules(lake.assign(**{column: value}))
