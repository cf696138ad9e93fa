"""Reports on given assessments, so that no test depends on what quality control concludes."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, list_messages
from forecast_helpers import build_rejection_mask
from known_basins import replace_values

from floodfan.assimilation.assessment import find_outage_steps
from floodfan.domain.suspect_values import Assessment, ImpliedRain, SuspectValue
from floodfan.forecasting.forecaster import ForecastEngine
from floodfan.reports.figures.forecast import plot_flow_fan, plot_level_fan
from floodfan.reports.summaries.bulletin import build_bulletin, summarize_cycle
from floodfan.reports.summaries.forecast import assess_forecast, describe_issue
from floodfan.utils.messages import Message

TIME = pd.Timestamp("2003-06-19")  # the last of `gauged_river`
DAY = pd.Timedelta(days=1)
IMPLIED_RAIN = ImpliedRain(TIME - DAY, TIME, 0.0, 64.0)


@pytest.fixture
def issue(gauged_scheme, gauged_river, monkeypatch):
    """Return a function that forecasts with an assessment. The scheme's warning level, 12.5 m, is 160 m³/s."""
    monkeypatch.setattr(type(gauged_scheme.posterior), "converged", True)

    def issue_forecast(
        *suspects, fraction=0.0, implied_rain=None, has_unexplained_rise=False, flow_m3s=5.2, level_m=np.nan, **options
    ):
        if fraction:
            suspects = (*suspects, SuspectValue("flow_m3s", TIME, flow_m3s, "wrong", fraction))

        def assess_observations(engine, row):
            rejection_mask = build_rejection_mask(engine.member_count, fraction)
            return Assessment(suspects, rejection_mask, implied_rain, has_unexplained_rise)

        monkeypatch.setattr(ForecastEngine, "assess_observations", assess_observations)
        river = replace_values(gauged_river.assign(level_m=np.nan), TIME, ["flow_m3s", "level_m"], [flow_m3s, level_m])
        return gauged_scheme.forecast(river, at=TIME, **options)

    return issue_forecast


def build_suspect(age_days, probability, series="flow_m3s", kind="wrong", value=7.0):
    return SuspectValue(series, TIME - age_days * DAY, value, kind, probability)


def find_parameters(messages, code):
    return [nested.parameters for message in messages for nested in list_messages(message) if nested.code == code]


def list_suspect_codes(messages):
    return [code for code in list_codes(messages) if code.startswith("suspects.")]


def test_small_probabilities_are_only_in_table(issue):
    forecast = issue(build_suspect(3, 0.19))
    assert forecast.status == "ok"
    assert list_suspect_codes([forecast.verdict.headline, *forecast.verdict.cautions]) == []
    assert list(forecast.suspect_values.probability) == [0.19]


@pytest.mark.parametrize("fraction", [1 / 32, 0.05, 0.9])
def test_latest_flow_that_any_member_rejects_is_warned_of(issue, fraction):
    forecast = issue(fraction=fraction)
    assert assess_forecast(forecast).codes == ("observation_suspect",)
    assert find_parameters(forecast.verdict.cautions, "suspects.latest_flow") == [
        {"flow_m3s": 5.2, "time": TIME.date(), "probability": pytest.approx(fraction, abs=0.01)}
    ]


@pytest.mark.parametrize(("fraction", "has_both_cases"), [(1 / 32, False), (0.05, True), (0.9, True), (31 / 32, False)])
def test_lead_gives_both_cases_only_if_each_has_enough_members(issue, fraction, has_both_cases):
    assert (build_bulletin(issue(fraction=fraction)).lead.code == "reports.outlook_suspect") == has_both_cases


def test_doubted_earlier_value_is_named_but_changes_neither_status_nor_banner(issue):
    forecast = issue(build_suspect(3, 0.3))
    assert forecast.status == "ok"
    assert "suspects.doubted" in list_codes(build_bulletin(forecast).cautions)
    assert build_bulletin(forecast).alert == build_bulletin(issue()).alert


def test_rejected_value_is_named_with_time_value_and_probability(issue):
    forecast = issue(build_suspect(3, 0.8, "rain_A_mm", "too_high", 888))
    cautions = build_bulletin(forecast).cautions
    [values] = find_parameters(cautions, "suspects.gauge_rain")
    assert (values["gauge"], values["rain_mm"]) == ("A", 888)
    assert values["period"].parameters["time"] == (TIME - 3 * DAY).date()
    assert find_parameters(cautions, "reports.probability") == [{"probability": 0.8}]
    assert assess_forecast(forecast).codes == ("observation_suspect",)


@pytest.mark.parametrize("kind", ["too_high", "missed"])
@pytest.mark.parametrize(("age_days", "probability", "is_stated"), [(0, 0.8, False), (0, 0.4, True), (1, 0.8, True)])
def test_rain_of_last_day_is_not_stated_if_rejected(issue, kind, age_days, probability, is_stated):
    forecast = issue(build_suspect(age_days, probability, "rain_mm", kind))
    assert (describe_issue(forecast).code == "reports.issued_with_rain") == is_stated


def test_consecutive_values_and_gauge_outage_each_share_a_line(issue):
    flows = [build_suspect(age_days, 0.9) for age_days in (7, 4, 3, 2)]
    zeros = [build_suspect(age_days, 0.9, "rain_A_mm", "missed", 0) for age_days in (6, 3, 1)]
    periods = find_parameters(build_bulletin(issue(*flows, *zeros)).cautions, "suspects.period")
    assert [(period["last"] - period["first"]).days for period in periods] == [5, 2]


def test_many_rejections_do_not_flood_bulletin(issue):
    cautions = build_bulletin(issue(*(build_suspect(age_days, 0.9) for age_days in range(20, 0, -2)))).cautions
    assert list_codes(cautions).count("suspects.rejected") == 4
    assert find_parameters(cautions, "suspects.more_rejected") == [{"count": 6}]


def test_headline_gives_peak_of_accepting_and_rejecting_members(issue):
    forecast = issue(fraction=0.25)
    parameters = forecast.verdict.headline.parameters
    assert parameters["rejected_m3s"] == forecast.peak_m3s[:64].median()
    assert parameters["accepted_m3s"] == forecast.peak_m3s[64:].median()


def test_rejection_mask_follows_members_of_weather_ensemble(issue):
    rain = pd.DataFrame({"time": [TIME + DAY], "member_1": [0], "member_2": [5], "member_3": [9]})
    forecast = issue(fraction=0.25, rain=rain)
    assert np.flatnonzero(forecast.assessment.flow_rejection_mask).tolist() == list(range(64))
    assert len(forecast.assessment.flow_rejection_mask) == len(forecast.peak_m3s) == 255


@pytest.mark.parametrize("options", [{"fraction": 1}, {"fraction": 0.8}, {"reject": ("flow", TIME)}])
def test_rejected_flow_is_not_current_and_sets_no_stage(issue, options):
    forecast = issue(flow_m3s=250, level_m=13.46, **options)
    bulletin = build_bulletin(forecast)
    assert not forecast.stages.passed_now.any()
    assert "bulletin.last_observed" not in list_codes(remark for tile in bulletin.tiles for remark in tile.remarks)
    assert bulletin.lead.code in ("suspects.outlook_rejected", "reports.outlook_suspect")
    assert forecast.status == "doubtful"


def test_level_that_contradicts_rejected_flow_is_kept(issue):
    forecast = issue(flow_m3s=25, level_m=13.46, fraction=1)
    assert forecast.stages.passed_now.warning
    assert "reports.level_without_flow" not in list_codes(forecast.verdict.cautions)


@pytest.mark.parametrize("fraction", [0.3, 0.8])
def test_colour_of_doubted_flow_is_conditional(issue, fraction):
    codes = list_codes([build_bulletin(issue(flow_m3s=250, fraction=fraction)).alert.message])
    assert "suspects.color_reached_if_right" in codes
    assert not any(code.startswith("bulletin.color_reached") for code in codes)


@pytest.mark.parametrize("fraction", [0.3, 0.8])
def test_colour_of_observed_level_is_unconditional_beside_suspect_flow(issue, fraction):
    alert = build_bulletin(issue(flow_m3s=25, level_m=13.46, fraction=fraction)).alert
    assert "bulletin.color_reached" in list_codes([alert.message])


def test_implied_rain_is_stated(issue):
    forecast = issue(implied_rain=IMPLIED_RAIN)
    bulletin = build_bulletin(forecast)
    assert assess_forecast(forecast).codes == ("unexplained_rise",)
    assert find_parameters(bulletin.cautions, "suspects.implied_rain")[0]["estimated_mm"] == 64
    assert "suspects.rain_missed" in list_codes([bulletin.lead])


def test_implied_rain_replaces_general_warning_on_unexplained_rise(issue):
    codes = list_codes(issue(implied_rain=IMPLIED_RAIN, has_unexplained_rise=True).verdict.cautions)
    assert "suspects.implied_rain" in codes
    assert "reports.unexplained_rise" not in codes


def test_unexplained_rise_that_members_do_not_continue_has_no_peak(issue):
    forecast = issue(has_unexplained_rise=True, rain="none")
    bulletin = build_bulletin(forecast)
    assert bulletin.lead.code == "reports.peak_indeterminate"
    assert "reports.peak_indeterminate" in list_codes([summarize_cycle(forecast).headline])
    assert "reports.unexplained_rise" in list_codes(bulletin.cautions)


@pytest.mark.parametrize(("has_unexplained_rise", "is_recession_stated"), [(False, True), (True, False)])
def test_recession_is_stated_only_if_peak_is_determinate(issue, has_unexplained_rise, is_recession_stated):
    forecast = issue(flow_m3s=250, has_unexplained_rise=has_unexplained_rise, rain="none")
    forecast = replace(forecast, members=forecast.members * 0 + 1, stages=forecast.stages.assign(chance=0.0))
    codes = list_codes(forecast.verdict.details)
    assert ("reports.recedes_below" in codes) == is_recession_stated
    assert ("reports.recession_indeterminate" in codes) != is_recession_stated
    outcome_codes = list_codes(row.outcome for row in build_bulletin(forecast).stage_rows)
    assert ("bulletin.exceeded_receding" in outcome_codes) == is_recession_stated


@pytest.mark.parametrize(("rain_mm", "is_recorded"), [(0.0, True), (np.nan, False)])
def test_only_zeros_are_reported_as_recorded_and_missed(scheme, basin, rising_time, rain_mm, is_recorded):
    is_outage = basin.times >= rising_time - 8 * basin.step
    faulty = replace(basin, rain_mm=np.where(is_outage, rain_mm, basin.rain_mm))
    bulletin = build_bulletin(scheme.forecast(faulty, at=rising_time + basin.step))
    codes = list_codes([bulletin.lead, *bulletin.cautions])
    assert ("suspects.implied_rain" in codes) == is_recorded
    assert ("suspects.rain_missed" in codes) == is_recorded
    assert ("suspects.implied_rain_without_record" in codes) != is_recorded


def test_zeros_beside_missing_rain_are_reported_as_missed(issue):
    zero = build_suspect(1, 0.9, "rain_mm", "missed", 0)
    bulletin = build_bulletin(issue(zero, implied_rain=IMPLIED_RAIN._replace(recorded_mm=None)))
    assert "suspects.rain_missed" in list_codes([bulletin.lead])


def test_rain_rejected_as_too_high_is_not_reported_as_missed(issue):
    spike = build_suspect(0, 0.99, "rain_mm", "too_high", 974)
    bulletin = build_bulletin(issue(spike, implied_rain=ImpliedRain(TIME, TIME, None, 64.0)))
    codes = list_codes([bulletin.lead, *bulletin.cautions])
    assert "suspects.implied_rain_without_record" in codes
    assert {"suspects.rain_missed", "suspects.implied_rain"}.isdisjoint(codes)


@pytest.mark.parametrize(("age_days", "probability", "is_warned"), [(0, 0.99, False), (0, 0.3, True), (1, 0.99, True)])
def test_rain_above_record_is_warned_of_unless_rejected(issue, age_days, probability, is_warned):
    forecast = issue(build_suspect(age_days, probability, "rain_mm", "too_high", 974))
    history = replace(forecast.history, rain_mm=np.r_[forecast.history.rain_mm[:-1], 974])
    cautions = build_bulletin(replace(forecast, history=history)).cautions
    assert ("reports.rain_out_of_range" in list_codes(cautions)) == is_warned


@pytest.mark.parametrize(
    ("recorded_mm", "expected_steps"),
    [([0, 0, 0, 0, 0, 0], [1, 2, 3, 4]), ([0, 0, 5, 0, 0, 0], [1, 4]), ([0, np.nan, 0, 0, 0, 0], [4])],
)
def test_outage_spans_implied_steps_within_run_of_zeros(recorded_mm, expected_steps):
    is_implied = np.isin(np.arange(6), [1, 4])
    assert np.flatnonzero(find_outage_steps(np.array(recorded_mm), is_implied)).tolist() == expected_steps


def test_outage_with_dry_step_is_one_caution(scheme, basin, rising_time, monkeypatch):
    def estimate_unrecorded_mm(analysis, data, missed_probabilities):
        return np.r_[np.zeros(len(missed_probabilities) - 4), 30, 0, 30, 30]

    monkeypatch.setattr("floodfan.assimilation.assessment._estimate_unrecorded_mm", estimate_unrecorded_mm)
    is_outage = basin.times >= rising_time - 8 * basin.step
    faulty = replace(basin, rain_mm=np.where(is_outage, 0, basin.rain_mm))
    cautions = build_bulletin(scheme.forecast(faulty, at=rising_time + basin.step)).cautions
    assert list_codes(cautions).count("suspects.river_reason_missed") == 1


def test_unknown_recorded_rain_is_saved_as_null(issue, tmp_path):
    issue(implied_rain=IMPLIED_RAIN._replace(recorded_mm=None)).save(tmp_path)
    assert json.loads((tmp_path / "forecast.json").read_bytes())["implied_rain"]["recorded_mm"] is None


def test_only_recent_rulings_are_named_and_acceptance_is_no_warning(issue):
    forecast = issue(accept=["flow@2003-06-17..2003-06-18", "A@2003-01-01..2003-01-03"])
    assert list_codes(build_bulletin(forecast).cautions).count("suspects.accepted_by_user") == 1
    assert find_parameters(forecast.verdict.notes, "suspects.old_rulings")[0]["count"] == 3
    assert forecast.status == "ok"


def test_only_terminal_names_options(issue):
    forecast = issue(fraction=1)
    assert find_parameters(summarize_cycle(forecast).details, "suspects.how_to_overrule") == [
        {"argument": "flow@2003-06-19"}
    ]
    assert "suspects.how_to_overrule" not in list_codes(build_bulletin(forecast).cautions)


@pytest.mark.parametrize("plot", [plot_flow_fan, plot_level_fan])
def test_chart_marks_rejected_flow_without_rescaling(issue, plot):
    forecast = issue(flow_m3s=2000, reject=("flow", TIME))
    chart = plot(forecast)
    assert str(Message("suspects.legend_rejected")) in [mark.label for mark in chart.legend]
    unmarked = replace(forecast, recorded=forecast.history)
    assert chart.panels[-1].y_axis.compute_limits() == plot(unmarked).panels[-1].y_axis.compute_limits()


def test_suspect_values_and_implied_rain_are_saved(issue, tmp_path):
    issue(build_suspect(3, 0.8), implied_rain=IMPLIED_RAIN).save(tmp_path)
    expected = {"series": "flow_m3s", "value": 7, "kind": "wrong", "probability": 0.8, "decision": "rejected"}
    summary = json.loads((tmp_path / "forecast.json").read_bytes())
    assert summary["suspect_values"] == [expected | {"time": "2003-06-16T00:00:00"}]
    assert summary["implied_rain"]["estimated_mm"] == 64
    assert pd.read_csv(tmp_path / "suspect_values.csv").to_dict("records") == [expected | {"time": "2003-06-16"}]
    sheet = pd.read_excel(tmp_path / "tables.xlsx", "suspect_values", engine="calamine")
    assert sheet.drop(columns="time").to_dict("records") == [expected]
