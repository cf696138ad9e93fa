"""A synthetic basin as a bureau records it: two sub-basins below a dam, levels in selected floods, and daily rain."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scalar_model
import synthetic
from assertions import list_codes, list_messages, raises_input_error
from fit_stubs import fit_with_short_holdout
from forecast_helpers import get_verdict_parameters
from known_basins import TRUTH, get_interval_width, replace_values
from scipy.signal import lfilter

import floodfan
from floodfan.forecasting.forecast import issue_forecast
from floodfan.reports.overview import build_forecast_row, rank_by_flood_risk, summarize_batch
from floodfan.reports.summaries.bulletin import determine_alert
from floodfan.storage.cycles import decode_request, encode_request

STEP_H = 3
KE = 4.0
XE = 0.2
DEPTHS_M = np.linspace(0, 6, 61)
CONFIG = f"""
name = "synthetic"
files = ["floods.csv", "daily.csv"]
upstream_reaches = 2
levels_m = {{warning = 12.2, guaranteed = 22.0}}
subbasins = [
    {{name = "hills", area_km2 = 200, reaches = 1, weights = {{A = 1}}}},
    {{name = "plain", area_km2 = 100, weights = {{B = 1}}}},
]
rating = [{{level_m = {(10 + DEPTHS_M).tolist()}, flow_m3s = {(20 * DEPTHS_M**2).tolist()}}}]
"""


def route_muskingum(inflow_m3s):
    inflow_storage_h = KE * XE
    outflow_storage_h = KE * (1 - XE)
    numerator = [STEP_H / 2 - inflow_storage_h, STEP_H / 2 + inflow_storage_h]
    return lfilter(numerator, [outflow_storage_h + STEP_H / 2, STEP_H / 2 - outflow_storage_h], inflow_m3s)


def simulate_subbasin(table, rain_column, area_km2):
    rain_mm, pet_mm = table[[rain_column, "pet_mm"]].to_numpy().T.copy()
    return scalar_model.simulate_flow_m3s(np.array([*TRUTH.values()]), rain_mm, pet_mm, float(STEP_H), area_km2)


def compute_relative_error(basin, continuous_table):
    simulated_m3s = floodfan.simulate(basin, TRUTH | {"KE": KE, "XE": XE}).iloc[:, 0].dropna()[:-1]
    true_m3s = continuous_table.flow_m3s[simulated_m3s.index]
    return (simulated_m3s - true_m3s).abs().mean() / true_m3s.mean()


@pytest.fixture(scope="module")
def continuous_table():
    rng = np.random.default_rng(4)
    table = synthetic.generate_weather(days=5 * 365, step_h=STEP_H, seed=4)
    table.index += pd.Timedelta(hours=STEP_H)
    ratios = rng.uniform(0.3, 1.3, 5 * 365).repeat(8)
    table = table.assign(rain_A_mm=table.rain_mm * ratios, rain_B_mm=table.rain_mm * (3 - 2 * ratios)).round(2)
    table["upstream_m3s"] = rng.choice([5.0, 40, 120], len(table) // 4, p=[0.6, 0.3, 0.1]).repeat(4)
    upper_m3s = route_muskingum(table.upstream_m3s) + simulate_subbasin(table, "rain_A_mm", 200)
    table["flow_m3s"] = route_muskingum(upper_m3s) + simulate_subbasin(table, "rain_B_mm", 100)
    noise = np.exp(lfilter([0.02], [1, -0.7], rng.standard_normal(len(table))))
    return table.drop(columns="rain_mm").assign(level_m=(10 + np.sqrt(table.flow_m3s * noise / 20)).round(3))


@pytest.fixture(scope="module")
def directory(continuous_table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bureau")
    floods = []
    for start in range(2400, len(continuous_table) - 600, 600):
        daily_rain_mm = continuous_table.rain_A_mm[start + 60 : start + 500].rolling(8).sum()
        storm_day_row = (start + 60 + int(daily_rain_mm.argmax())) // 8 * 8
        floods.append(continuous_table[storm_day_row - 24 : storm_day_row + 40].assign(event=f"no{len(floods)}"))
    pd.concat(floods).drop(columns="flow_m3s").to_csv(directory / "floods.csv")
    days = (continuous_table.index - pd.Timedelta(hours=1)).normalize()
    continuous_table[["rain_A_mm", "rain_B_mm", "pet_mm"]].groupby(days).sum().to_csv(directory / "daily.csv")
    (directory / "basin.toml").write_text(CONFIG, "utf-8")
    return directory


@pytest.fixture(scope="module")
def basin(directory):
    return floodfan.read_basin(directory / "basin.toml")


@pytest.fixture(scope="module")
def scheme(basin, directory):
    sampled_names = ["K", "SM", "CS", "KE", "XE"]
    fixed = {name: value for name, value in TRUTH.items() if name not in sampled_names}
    settings = {"vary": sampled_names, "fixed": fixed}
    fit_with_short_holdout(basin.until("2005-06-30"), settings=settings).save(directory / "scheme")
    return floodfan.load(directory / "scheme")


@pytest.fixture(scope="module")
def issue_time(basin):
    """Three steps before the peak of the last flood."""
    rows = basin.find_event_rows(basin.events[-1])
    return basin.times[rows.start + int(basin.flow_m3s[rows].argmax()) - 3]


@pytest.fixture(scope="module")
def recent_table(continuous_table, issue_time):
    return continuous_table[:issue_time][-80:]


@pytest.fixture(scope="module")
def recent_levels(recent_table):
    return recent_table.drop(columns="flow_m3s")[-40:]


def test_restart_from_daily_rain_is_more_accurate_than_without(basin, continuous_table, directory):
    (directory / "floods_only.toml").write_text(CONFIG.replace(', "daily.csv"', ""), "utf-8")
    floods_only = floodfan.read_basin(directory / "floods_only.toml")
    error = compute_relative_error(basin, continuous_table)
    assert error < 0.04
    assert 3 * error < compute_relative_error(floods_only, continuous_table) < 0.3
    notes = {note.code: note.parameters for note in floods_only.notes}
    assert notes["records.segments"]["count"] == 20
    assert notes["records.segment_gaps_without_rain"]["count"] == 19


def test_floods_before_continuous_record_remain_segments(basin, continuous_table):
    early_floods = basin.table().drop(columns="spread_rain_mm").dropna().set_index("time")[:"2003"]
    later_years = continuous_table["2004":].assign(rain_mm=continuous_table.rain_A_mm)
    mixed = floodfan.read_basin(pd.concat([early_floods, later_years]), area_km2=300)
    assert mixed.is_segmented
    assert not mixed.gap_affected_mask[np.isfinite(mixed.flow_m3s)].any()
    assert not mixed.until(basin.events[1].last).is_segmented


def test_posterior_recovers_routing_parameters(scheme):
    values = scheme.parameters.value
    assert scheme.posterior.converged
    assert values["KE"] == pytest.approx(KE, rel=0.05)
    assert values["XE"] == pytest.approx(XE, abs=0.05)


def test_holdout_consists_of_named_floods(scheme):
    floods = scheme.trial.floods.table
    assert list(floods.flood) == [f"no{index}" for index in range(len(floods))]
    assert (floods.period == "test").sum() == 6
    assert floods.nse[floods.period == "test"].min() > 0.9


def test_hindcast_skips_gaps_and_equals_forecast(scheme, basin, issue_time):
    hindcast = scheme.hindcast(basin, leads="3h,12h").table
    assert not basin.inter_segment_mask[basin.times.get_indexer(hindcast.issued)].any()
    for time in (issue_time, pd.Timestamp(basin.events[-1].first)):
        forecast = scheme.forecast(basin.until(time), horizon="12h").table
        np.testing.assert_allclose(forecast.q50[[0, 3]], hindcast.q50[hindcast.issued == time], rtol=1e-5)


def test_levels_and_stage_probabilities_are_forecast_and_saved(scheme, directory, issue_time, continuous_table):
    forecast = scheme.forecast(directory / "basin.toml", at=issue_time, rain="observed", horizon="24h")
    true_levels_m = continuous_table.level_m[forecast.table.valid]
    np.testing.assert_allclose(forecast.level_table.q50, true_levels_m, atol=0.15)
    assert true_levels_m.max() > 12.4
    forecast.save(directory / "forecast")
    stages = json.loads((directory / "forecast" / "forecast.json").read_bytes())["stages"]
    assert stages["warning"]["chance"] > 0.9
    assert stages["guaranteed"]["chance"] == 0
    assert list(pd.read_csv(directory / "forecast" / "level.csv")) == list(forecast.table)


def test_rain_outage_is_not_segment_gap_and_widens_interval(scheme, recent_table):
    observations = recent_table.drop(columns="flow_m3s")
    with_outage = replace_values(observations, observations.index[-10:], ["rain_A_mm", "rain_B_mm"], np.nan)
    forecast = scheme.forecast(with_outage, rain="none")
    assert get_interval_width(forecast, 3) > get_interval_width(scheme.forecast(observations, rain="none"), 3)
    assert get_verdict_parameters(forecast)["reports.rain_missing"]["duration_h"] == 30


@pytest.mark.parametrize(
    ("column", "factor", "expected_codes"),
    [
        ("flow_m3s", 10, {"suspects.latest_flow", "suspects.rejected"}),  # no level is compared with a rejected flow
        ("level_m", 0, {"reports.level_below_rating"}),
        ("level_m", 0.92, {"reports.level_below_rating"}),
    ],
)
def test_single_entry_error_does_not_lower_forecast_level(
    scheme, recent_table, issue_time, column, factor, expected_codes
):
    faulty = replace_values(recent_table, issue_time, column, factor * recent_table[column].iloc[-1])
    forecast = scheme.forecast(faulty, rain="none")
    expected_m = scheme.forecast(recent_table, rain="none").levels.members.max().median()
    assert forecast.levels.members.max().median() > expected_m - 0.15
    assert expected_codes & get_verdict_parameters(forecast).keys()


def test_hindcast_does_not_fill_inflow_from_later_observation(scheme, continuous_table):
    observations = continuous_table[-40:].shift(freq="800D")
    observations = replace_values(observations, observations.index[:20], "upstream_m3s", np.nan)
    hindcast = scheme.hindcast(observations, leads="3h", start=observations.index[10]).table
    assert hindcast.q50[0] == pytest.approx(scheme.forecast(observations[:11], horizon="3h").table.q50[0], rel=1e-5)


def test_cycle_with_new_rating_equals_forecast_from_all_observations(scheme, directory, issue_time, tmp_path):
    floods = pd.read_csv(directory / "floods.csv", index_col="time", parse_dates=True)[:issue_time]
    new_config = CONFIG.replace(str((10 + DEPTHS_M).tolist()), str((9.5 + DEPTHS_M).tolist()))

    def forecast_from_files(observations, config, **options):
        observations.to_csv(tmp_path / "floods.csv")
        config = config.replace("daily.csv", (directory / "daily.csv").as_posix())
        (tmp_path / "basin.toml").write_text(config, "utf-8")
        return scheme.forecast(tmp_path / "basin.toml", **options)

    forecast_from_files(floods[:-2], CONFIG, archive=tmp_path / "cycles.db")
    cycle = forecast_from_files(floods[-3:], new_config, archive=tmp_path / "cycles.db")
    np.testing.assert_allclose(cycle.levels.members, forecast_from_files(floods, new_config).levels.members, rtol=1e-5)


def test_alert_and_overview_include_exceeded_stages_and_other_scenarios(scheme, recent_table):
    forecast = scheme.forecast(recent_table, rain=["none", "300mm/12h"])
    stages = forecast.stages.assign(chance=0.0, passed_now=forecast.stages.index.isin(["near_warning", "warning"]))
    wet_scenario = replace(forecast.others[0], stages=stages.assign(chance=1.0))
    receding = replace(forecast, stages=stages, others=(wet_scenario,))
    safe = replace(forecast, stages=stages.assign(passed_now=False))
    assert "bulletin.other_scenario_higher" in list_codes([determine_alert(receding, has_cautions=False).message])
    summary = pd.DataFrame([build_forecast_row(result) | {"status": "ok"} for result in (safe, receding)])
    assert list(rank_by_flood_risk(summary).index) == [1, 0]
    headline = list_messages(summarize_batch(summary, fitting=False).headline)
    [at_risk] = [message.parameters for message in headline if message.code == "reports.batch_at_risk"]
    assert (at_risk["basin_count"], at_risk["total_count"]) == (1, 2)


def test_archived_forecast_equals_direct_forecast(scheme, basin, directory, issue_time, tmp_path):
    expected = scheme.forecast(directory / "basin.toml", at=issue_time).members
    for name, data in (("files", directory / "basin.toml"), ("basin", basin)):
        archive_path = tmp_path / f"{name}.db"
        forecast = scheme.forecast(data, at=issue_time, archive=archive_path)
        np.testing.assert_allclose(forecast.members, expected, rtol=1e-5)
        np.testing.assert_allclose(floodfan.Archive(archive_path).reproduce(1).members, expected, rtol=1e-5)


def test_second_inflow_plan_is_alternative_scenario(scheme, recent_levels, tmp_path):
    forecast = scheme.forecast(recent_levels, rain="none", inflow=[500, "2000"], archive=tmp_path / "cycles.db")
    reproduced = floodfan.Archive(tmp_path / "cycles.db").reproduce(1)
    expected = [scheme.forecast(recent_levels, rain="none", inflow=plan).members for plan in (500, 2000)]
    for result in (forecast, reproduced):
        np.testing.assert_allclose([scenario.members for scenario in (result, *result.others)], expected, rtol=1e-5)
    forecast.save(tmp_path / "now")
    assert list(pd.read_csv(tmp_path / "now" / "scenarios.csv").inflow) == [500, 2000]


def test_inflow_without_plan_is_sampled_from_the_record(scheme, recent_levels):
    """The dam releases 120 m³/s now, and 5 m³/s at most times."""
    forecast = scheme.forecast(recent_levels, rain="none")
    assert forecast.table.q50.iloc[-1] < 60 < forecast.table.q95.iloc[-1] < 200
    assert get_verdict_parameters(forecast)["reports.inflow_sampled"]["inflow_m3s"] == 120


def test_cycle_archived_with_a_held_inflow_is_reproduced(scheme, recent_levels):
    forecast = scheme.forecast(recent_levels, rain="none")
    values = json.loads(encode_request(forecast.request))
    del values["inflow_sampled"]
    reproduced = issue_forecast(scheme, forecast.recorded, decode_request(json.dumps(values)))
    held = scheme.forecast(recent_levels, rain="none", inflow=recent_levels.upstream_m3s.iloc[-1])
    np.testing.assert_allclose(reproduced.members, held.members, rtol=1e-5)


def test_planned_release_is_routed_and_extrapolation_is_reported(scheme, recent_levels, continuous_table, issue_time):
    scenario = pd.DataFrame({"rain_mm": 0.0, "upstream_m3s": 1000.0}, continuous_table[issue_time:].index[1:17])
    from_table = scheme.forecast(recent_levels, rain=scenario)
    assert from_table.table.q50.iloc[-1] == pytest.approx(1000, rel=0.25)
    assert {"reports.rating_extrapolated", "reports.inflow_out_of_range"} <= get_verdict_parameters(from_table).keys()

    from_plan = scheme.forecast(recent_levels, rain=["none", "unknown"], inflow="1000")
    pd.testing.assert_frame_equal(from_plan.members, from_table.members)
    assert from_plan.others[0].table.q50.iloc[-1] > 700
    assert "reports.inflow_planned" in get_verdict_parameters(from_plan)
    with raises_input_error("forecasting.inflow_given_twice"):
        scheme.forecast(recent_levels, rain=scenario, inflow="1000")


def test_observations_without_routed_inflow_are_rejected(scheme, recent_levels):
    with raises_input_error("records.inflow_column_missing"):
        scheme.forecast(recent_levels.drop(columns="upstream_m3s"))
