from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error
from pi_texts import format_series, write_series

from .message_lookup import get_parameters


def test_forecast_equals_hindcast_row_for_any_data_length(rules, lake, flood_day):
    hindcast = rules.validation.hindcast.set_index("issued", drop=False)
    for data, day in ((lake[:flood_day], flood_day), (lake["2004-01-01":"2004-01-03"], "2004-01-03")):
        row = rules.forecast(data, quantiles=[5, 50, 95]).table.drop(columns=["observed", "crps"]).iloc[0]
        assert dict(row) == dict(hindcast.loc[day, row.index])


def test_two_rows_with_gap_between_them_suffice(rules, lake):
    assert rules.forecast(lake.iloc[[-3, -1]]).issued == lake.index[-1]


def test_missing_rain_is_reported_and_interval_stays_calibrated(rules, lake, fit_lake_rules, flood_day):
    data = lake.assign(rain_mm=lake.rain_mm[:"2003"])
    forecast = rules.forecast(data, at=flood_day)
    caution = forecast.verdict.cautions[0]
    assert caution.code == "level_rules.inputs_imputed"
    assert "level_rules.short_feature_sum" in list_codes([caution])
    assert forecast.members.min() < forecast.table.observed[0] < forecast.members.max()
    scores = fit_lake_rules(data).validation.scores.iloc[-1]
    assert scores.coverage_90 > 0.86
    assert scores.high_coverage_90 > 0.8
    assert rules.validation.scores.iloc[-1].crps < scores.crps < scores.persistence_crps


def test_flood_with_missing_feature_does_not_reach_default_rule(fit_lake_rules, lake):
    peak_time = lake.level_m["2004":].idxmax()
    forecast = fit_lake_rules(tree="class_rules").forecast(lake.loc[[peak_time]].assign(rain_mm=np.nan))
    assert forecast.probabilities[3] > 0.7


@pytest.mark.parametrize("tree", ["class", "class_rules"])
def test_class_rules_keep_high_water_out_of_lowest_class(fit_lake_rules, lake, tree):
    rules = fit_lake_rules(tree=tree, classes=[3.2, 3.5, 9])
    assert rules.validation.hindcast.query("now > 3.6").p0.max() < 0.05
    assert rules.forecast(lake).verdict.details[3].code == "level_rules.outcome_probability_unknown"


def test_forecast_within_training_ranges_has_only_cautions_of_its_rules(rules, lake):
    assert rules.forecast(lake[:"2005-03-01"]).verdict.cautions == rules.verdict.cautions


def test_feature_out_of_range_leads_verdict(rules, lake):
    data = lake[:"2005-03-01"].copy()
    data.loc["2005-03-01", "level_m"] = 31.2
    verdict = rules.forecast(data, now="2005-03-02", accept="level@2005-03-01").verdict
    assert verdict.headline.parameters["first"].code == "level_rules.headline_out_of_range"
    assert verdict.cautions[1].code == "level_rules.input_out_of_range"
    assert str(verdict.cautions[1].parameters["value"]) == "31.2 m"


def test_month_without_training_cases_causes_warning(fit_lake_rules, lake):
    winter_levels = lake.level_m.where(lake.index.month.isin([11, 12, 1, 2]))
    forecast = fit_lake_rules(lake.assign(level_m=winter_levels), tree="model").forecast(lake, at="2005-04-20")
    assert "level_rules.input_out_of_season" in list_codes(forecast.verdict.cautions)


def test_flatlined_gauge_causes_warning(rules, lake):
    data = lake[:"2005-04-20"].copy()
    data.loc["2005-03-01":, "level_m"] = data.level_m["2005-03-01"]
    assert rules.forecast(data).verdict.cautions[0].code == "level_rules.gauge_flatline"


def test_formula_extrapolated_far_beyond_its_cases_is_out_of_range(rules, lake):
    predictor = rules.predictor
    table = rules.forecast(lake).feature_values[None]
    assert not predictor.build_out_of_range_mask(table).any()
    rule_index = predictor.rules.evaluate(table, 0)[0][0]
    feature_index = predictor.rules.coefficients[rule_index].argmax()
    rule_ranges = predictor.training_ranges.rule_ranges.copy()
    rule_ranges[:, rule_index, feature_index] = table[0, feature_index] - 1000
    predictor = replace(predictor, training_ranges=replace(predictor.training_ranges, rule_ranges=rule_ranges))
    assert list(np.flatnonzero(predictor.build_out_of_range_mask(table))) == [feature_index]


def test_forecast_starts_from_last_level_and_reports_later_rain(rules, lake, flood_day):
    data = lake[:flood_day].copy()
    data.iloc[-2:, data.columns.get_loc("level_m")] = np.nan
    forecast = rules.forecast(data)
    assert forecast.issued == data.index[-3]
    rain_mm = get_parameters(forecast.verdict.cautions, "level_rules.rain_since_last_level")["rain_mm"]
    assert rain_mm == pytest.approx(data.rain_mm[-2:].sum())
    with raises_input_error("level_rules.no_level_at_issue", last_time=data.index[-3].date()):
        rules.forecast(data, at=flood_day)


def test_unknown_rain_lies_between_dry_and_storm_scenarios(known_rain_rules, lake, flood_day):
    day = flood_day - pd.Timedelta(days=2)
    storm = pd.DataFrame({"rain_mm": 30.0}, pd.date_range(day, periods=4))
    dry, unknown, wet = (known_rain_rules.forecast(lake, at=day, rain=rain) for rain in ("none", "unknown", storm))
    assert dry.members.mean() < unknown.members.mean() < wet.members.mean()
    assert unknown.members.std() > dry.members.std()


def test_unknown_rain_is_independent_of_later_rows(known_rain_rules, lake, flood_day):
    day = flood_day - pd.Timedelta(days=2)
    expected = known_rain_rules.forecast(lake[:day]).members
    np.testing.assert_array_equal(known_rain_rules.forecast(lake, at=day).members, expected)


def test_rules_without_future_rain_reject_scenario(rules, lake):
    with raises_input_error("level_rules.future_rain_not_used"):
        rules.forecast(lake, rain="none")


def test_rain_observed_since_last_level_overrides_scenario(known_rain_rules, lake):
    data = lake[:"2005-07-01"].copy()
    data.loc["2005-07-01", ["rain_mm", "level_m"]] = 100, np.nan
    storm = pd.DataFrame({"rain_mm": [100, 0, 0]}, pd.date_range("2005-07-01", periods=3))
    forecast = known_rain_rules.forecast(data, rain="none")
    np.testing.assert_array_equal(forecast.members, known_rain_rules.forecast(data[:-1], rain=storm).members)
    assert get_parameters(forecast.verdict.cautions, "level_rules.starts_from_last_level")["age_h"] == 24


@pytest.mark.parametrize(
    ("rain", "daily_rain_mm"), [("180mm/3d", [60, 60, 60]), ("30mm/1d,80毫米/1天", [30, 80, 0]), ("none", [0, 0, 0])]
)
def test_rain_totals_equal_same_rain_as_table(known_rain_rules, lake, rain, daily_rain_mm):
    scenario = pd.DataFrame({"rain_mm": daily_rain_mm}, pd.date_range("2005-07-02", periods=3))
    expected = known_rain_rules.forecast(lake, at="2005-07-01", rain=scenario).members
    np.testing.assert_array_equal(known_rain_rules.forecast(lake, at="2005-07-01", rain=rain).members, expected)


def test_pi_xml_scenario_equals_rain_totals(known_rain_rules, lake, tmp_path):
    path = tmp_path / "rain.xml"
    write_series(path, format_series("lake", "P.forecast", [60] * 3, "mm", start="2005-07-03", step_h=24))
    expected = known_rain_rules.forecast(lake, at="2005-07-01", rain="180mm/3d").members
    np.testing.assert_array_equal(known_rain_rules.forecast(lake, at="2005-07-01", rain=path).members, expected)


@pytest.mark.parametrize(
    ("rain", "expected_code"),
    [
        ("200mm/4d", "level_rules.rain_exceeds_lead_time"),
        ("200mm", "forecasting.rain_duration_missing"),
        ("200/3d", "forecasting.rain_invalid"),
        ("observed", "level_rules.observed_rain_incomplete"),
        (
            pd.DataFrame({"member_1": 1.0, "member_2": 2.0}, pd.date_range("2005-07-02", periods=3)),
            "level_rules.scenario_is_ensemble",
        ),
    ],
)
def test_invalid_rain_is_rejected(known_rain_rules, lake, rain, expected_code):
    with raises_input_error(expected_code):
        known_rain_rules.forecast(lake[:"2005-07-01"], rain=rain)
