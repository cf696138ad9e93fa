import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error
from known_basins import replace_values

import floodfan
from floodfan.domain.suspect_values import Ruling
from floodfan.forecasting.rulings import resolve_rulings
from floodfan.io.what_if import parse_rulings

TIME = pd.Timestamp("2003-06-19")  # the last of `gauged_river`
COLUMNS = ["rain_A_mm", "rain_B_mm", "rain_C_mm", "rain_呈村_mm", "rain_5_mm"]


@pytest.fixture
def spiked(gauged_river):
    return replace_values(gauged_river[800:], TIME, COLUMNS, [1, 2, 0.5, 888, 1.5])


def resolve_rejections(basin, *sources):
    return resolve_rulings(parse_rulings("reject", list(sources)), basin)


@pytest.mark.parametrize(
    ("name", "expected_series"),
    [
        ("流量", "flow_m3s"),
        ("Discharge", "flow_m3s"),
        ("rain", "rain_mm"),
        ("a", "rain_A_mm"),
        ("5", "rain_5_mm"),
        ("P5", "rain_5_mm"),
        ("rain_b_mm", "rain_B_mm"),
        ("呈村", "rain_呈村_mm"),
        ("呈村站", "rain_呈村_mm"),
        ("呈村雨量", "rain_呈村_mm"),
    ],
)
def test_series_is_found_by_its_usual_names(gauged_scheme, name, expected_series):
    [ruling] = resolve_rejections(gauged_scheme.record, f"{name}@2002-05-01")
    assert ruling.series == expected_series


def test_date_includes_every_step_of_its_day(basin, table):
    expected = [Ruling("reject", "flow_m3s", time, value) for time, value in table.flow_m3s["2002-05-01"].items()]
    assert list(resolve_rejections(basin, "flow@2002-05-01")) == expected


def test_period_includes_both_ends(basin):
    assert len(resolve_rejections(basin, "rain@2002-05-01 06:00..2002-05-02 06:00")) == 5


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("flow@2002-05-01 07:00", "suspects.ruling_unmatched"),
        ("flow@1990-01-01..1990-02-01", "suspects.ruling_unmatched"),
        ("flow@2002-05-03..2002-05-01", "suspects.ruling_unmatched"),
        ("level@2002-05-01", "suspects.ruling_series_empty"),
        ("evaporation@2002-05-01", "suspects.ruling_series_unknown"),
        ("呈村@2002-05-01", "suspects.ruling_series_unknown"),
    ],
)
def test_ruling_without_value_is_refused(basin, source, code):
    with raises_input_error(code):
        resolve_rejections(basin, source)


def test_ruling_after_issue_time_is_refused(gauged_scheme, spiked):
    with raises_input_error("suspects.ruling_unmatched", nearest=pd.Timestamp("2003-06-10").date()):
        gauged_scheme.forecast(spiked, at="2003-06-10", reject="flow@2003-06-11")


def test_contradictory_rulings_are_refused(gauged_scheme, spiked):
    with raises_input_error("suspects.ruling_conflict", series="flow_m3s"):
        gauged_scheme.forecast(spiked, accept="flow@2003-06-10..2003-06-12", reject="Q@2003-06-11")


@pytest.mark.parametrize(("name", "column"), [("flow", "flow_m3s"), ("B", "rain_B_mm"), ("rain", COLUMNS)])
def test_rejected_value_equals_blank(gauged_scheme, spiked, name, column):
    expected = gauged_scheme.forecast(replace_values(spiked, TIME, column, np.nan))
    np.testing.assert_allclose(gauged_scheme.forecast(spiked, reject=(name, TIME)).members, expected.members)


def test_gauge_spike_is_rejected_unless_accepted(gauged_scheme, spiked):
    screened = gauged_scheme.forecast(spiked, at=TIME)
    accepted = gauged_scheme.forecast(spiked, at=TIME, accept="呈村@2003-06-19")
    assert [screened.history.rain_mm[-1], accepted.history.rain_mm[-1]] == pytest.approx([1.25, 178.6])
    assert accepted.peak_m3s.median() > screened.peak_m3s.median()
    assert "suspects.mean_changed" in list_codes(screened.verdict.cautions)


def test_accepted_flow_is_rejected_by_no_member(gauged_scheme, gauged_river):
    river = replace_values(gauged_river, TIME, "flow_m3s", 900)
    assert gauged_scheme.forecast(river).rejection_fraction > 0.5
    assert gauged_scheme.forecast(river, accept=("flow", TIME)).rejection_fraction == 0


def test_rejected_flow_from_level_sets_no_stage(gauged_scheme, gauged_river):
    river = replace_values(gauged_river.assign(level_m=np.nan), TIME, ["flow_m3s", "level_m"], [np.nan, 13.0])
    forecast = gauged_scheme.forecast(river, reject=("flow", TIME))
    assert forecast.rulings == (Ruling("reject", "level_m", TIME, 13),)
    assert not forecast.stages.passed_now.any()


def test_unfinished_step_is_screened(gauged_scheme, spiked):
    forecast = gauged_scheme.forecast(spiked, now="2003-06-19 09:00", reject=("flow", TIME))
    assert (forecast.request.rain_so_far_mm, forecast.request.flow_so_far_m3s) == (pytest.approx(1.25), None)
    assert {"suspects.rejected", "suspects.rejected_by_user"} <= set(list_codes(forecast.verdict.cautions))


def test_hindcast_screens_gauges_as_forecast_does(gauged_scheme, spiked):
    hindcast = gauged_scheme.hindcast(spiked, leads="1d", start="2003-06-15").table
    assert hindcast.q50.iloc[-1] == pytest.approx(gauged_scheme.forecast(spiked).table.q50[0], rel=1e-4)


def test_archived_ruling_holds_until_overruled_or_corrected(gauged_scheme, gauged_river, tmp_path):
    path = tmp_path / "cycles.db"
    time = pd.Timestamp("2003-06-14")

    def run_cycle(rows, **rulings):
        return gauged_scheme.forecast(rows, archive=path, **rulings)

    run_cycle(gauged_river[800:-5], reject=("flow", time))
    carried = run_cycle(gauged_river[-6:-3])
    assert [ruling.action for ruling in carried.rulings] == ["reject"]
    expected = gauged_scheme.forecast(gauged_river[800:-3], reject=("flow", time))
    np.testing.assert_allclose(carried.members, expected.members, rtol=1e-4)

    run_cycle(gauged_river[-3:-2], at="2003-06-10")  # an earlier issue time must not drop it
    assert [ruling.action for ruling in run_cycle(gauged_river[-2:-1]).rulings] == ["reject"]
    assert [ruling.action for ruling in run_cycle(gauged_river[-1:], accept=("flow", time)).rulings] == ["accept"]
    assert run_cycle(gauged_river.loc[[time], ["flow_m3s"]] + 0.5).rulings == ()

    reproduced = floodfan.Archive(path).reproduce(2)
    assert reproduced.rulings == carried.rulings
    np.testing.assert_allclose(reproduced.members, carried.members, rtol=1e-4)


def test_cycle_with_rejected_rain_resumes_from_checkpoint(gauged_scheme, spiked, tmp_path):
    spiked = replace_values(spiked, pd.Timestamp("2003-04-10"), "rain_A_mm", 700)
    gauged_scheme.forecast(spiked[:-1], archive=tmp_path / "cycles.db", reject="rain@2003-04-01..2003-04-02")
    assert gauged_scheme.forecast(spiked[-1:], archive=tmp_path / "cycles.db").simulated_step_count < 20


def test_command_suggests_argument_that_overrules(gauged_scheme, spiked, run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(floodfan, "load", lambda _, progress: gauged_scheme)
    monkeypatch.setattr("floodfan.reports.export._write_forecast_pages", lambda *_: None)
    spiked.to_csv(tmp_path / "data.csv")
    arguments = "forecast", "scheme", tmp_path / "data.csv", "--out", tmp_path / "out"
    run_command(*arguments)
    argument = run_command.printed["suspects.how_to_overrule"]["argument"]
    assert run_command(*arguments, "--accept", argument, "--reject", "flow@2003-06-18")[0] == 0
    table = pd.read_csv(tmp_path / "out" / "suspect_values.csv").query("decision.str.endswith('by_user')")
    assert table[["series", "decision"]].to_numpy().tolist() == [
        ["flow_m3s", "rejected_by_user"],
        ["rain_呈村_mm", "accepted_by_user"],
    ]
