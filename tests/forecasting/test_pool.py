import json

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error
from reservoir_samples import build_curve, build_flood_m3s, build_reservoir

import floodfan
from floodfan.domain.release_policies import ReleasePlan
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.reservoir_inflow import ReservoirInflow
from floodfan.forecasting.pool import forecast_pool
from floodfan.reports.export import save_forecast

START = pd.Timestamp("2020-07-01")
HOURS = np.arange(0, 73, 6)
INFLOW = pd.DataFrame({"time": START + pd.to_timedelta(HOURS, "h"), "inflow_m3s": build_flood_m3s(HOURS)})
LEVELS_M = {"flood_limit": 105, "design": 109, "check": 110, "crest": 111}
RESERVOIR = build_reservoir(levels_m=LEVELS_M)
STORAGE_ONLY = {"name": "Synthetic", "storages_m3": {"design": 2e9}}


def route_flood(inflow=INFLOW, reservoir=RESERVOIR, **options):
    return floodfan.route(reservoir, inflow, **{"level_m": 104, "release": "free"} | options)


@pytest.fixture(scope="module")
def forecast(scheme, basin, rising_time):
    return scheme.forecast(basin, at=rising_time)


@pytest.fixture
def reservoir_path(tmp_path):
    pd.DataFrame(build_curve()).to_csv(tmp_path / "curve.csv", index=False)
    settings = 'name = "<b>Synthetic"\ncurve = "curve.csv"\nlevels_m = { flood_limit = 105, design = 109 }\n'
    (tmp_path / "reservoir.toml").write_text(settings, "utf-8")
    return tmp_path / "reservoir.toml"


def test_probabilities_count_the_members_that_pass_each_limit_of_their_season():
    season = {"start": "07-02", "end": "09-30", "flood_limit_m3": 1e8}
    limits_m3 = {"flood_limit": 9e8, "design": 1e9}
    reservoir = ReservoirConfig.model_validate({"name": "Synthetic", "storages_m3": limits_m3, "seasons": [season]})
    # All start above the season's flood limit, and lose 86.4 million m³ a day less their inflow.
    inflow = ReservoirInflow.from_members(np.tile([0.0, 100, 1000, 7000], (2, 1)), START, 24, np.nan)
    pool = forecast_pool(reservoir, inflow, 1.8e8, {"1000": ReleasePlan.hold(1000)})
    assert pool.limits.chance.to_dict() == {"flood_limit": 0.75, "design": 0.25}
    assert not pool.limits.above_at_start.any()
    assert pool.rising_fraction == 0.25
    assert pool.table.time.tolist() == [START, START + pd.Timedelta(days=1)]
    assert pool.storage_m3[1].tolist() == [1.8e8 - 8.64e7, 1.8e8 - 2 * 8.64e7]


def test_level_held_at_a_limit_does_not_pass_it():
    reservoir = build_reservoir(levels_m=LEVELS_M, rules=[{"above": "flood_limit", "release_m3s": "free"}])
    routing = route_flood(INFLOW.assign(inflow_m3s=100), reservoir, release="rules")
    assert routing.peak_level_m[1] == pytest.approx(105)
    assert routing.limits.chance.flood_limit == 0


def test_peak_between_rows_is_where_the_inflow_falls_to_the_release():
    inflow = pd.Series([200, 0], [START, START + pd.Timedelta(hours=10)])
    routing = floodfan.route(STORAGE_ONLY, inflow, storage_m3=1e9, release=150)
    assert routing.peak_time[1] == START + pd.Timedelta(hours=2.5)
    assert routing.outlook().peak_storage_m3.q50 == pytest.approx(1e9 + 50 * 9000 / 2)


def test_plan_as_text_equals_its_table_in_another_zone():
    inflow = INFLOW.assign(time=INFLOW.time.dt.tz_localize("+08:00"))
    plan = pd.DataFrame({"time": ["2020-06-30 12:00Z", "2020-06-30 23:00Z"], "outflow (m3/s)": [80, 150]})
    routing = route_flood(inflow, release=["80/7h,150", plan])
    assert routing.table.release_m3s[:3].tolist() == [80, 80, 150]
    pd.testing.assert_frame_equal(routing.table, routing.others[0].table)


def test_inflow_and_release_come_from_their_own_columns_of_one_chinese_table():
    table = pd.DataFrame({"时间": INFLOW.time, "出库流量(m³/s)": 90, "入库流量(m³/s)": INFLOW.inflow_m3s, "库水位": 1})
    pd.testing.assert_frame_equal(route_flood(table, release=table).table, route_flood(release=90).table)


def test_level_beyond_the_curve_is_in_the_headline_and_makes_the_result_doubtful():
    routing = route_flood(release=0)
    assert routing.peak_level_m[1] > 112
    assert routing.status == "doubtful"
    assert "reservoirs.outlook_extrapolated" in list_codes([routing.verdict.headline_message])
    assert {"reservoirs.above_curve", "reservoirs.overtopping"} <= set(list_codes(routing.verdict.caution_messages))


def test_alternative_beyond_the_curve_leaves_the_status_ok():
    routing = route_flood(release=["free", 0])
    assert (routing.status, routing.others[0].status) == ("ok", "doubtful")


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"release": 5000}, "plan_shortfall"),
        ({"release": 9, "reservoir": build_reservoir(min_release_m3s=10)}, "plan_below_minimum"),
        (
            {"release": 0, "reservoir": build_reservoir(spillway={"level_m": [106, 112], "release_m3s": [0, 900]})},
            "plan_excess",
        ),
        ({"inflow": INFLOW[:3]}, "still_rising"),
        ({"inflow": INFLOW.drop(range(3, 9))}, "inflow_gap"),
        ({"reservoir": build_reservoir(2e4)}, "fills_too_fast"),
    ],
)
def test_caution_is_given(options, code):
    assert f"reservoirs.{code}" in list_codes(route_flood(**options).verdict.caution_messages)


def test_feasible_plan_has_no_caution():
    assert not route_flood(reservoir=build_reservoir(2e7), release="100/13h,150").verdict.caution_messages


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"level_m": None}, "initial_state_invalid"),
        ({"storage_m3": 1e7}, "initial_state_invalid"),
        ({"level_m": 341}, "level_off_curve"),
        ({"level_m": 99}, "level_below_empty"),
        ({"level_m": None, "storage_m3": 900}, "initial_storage_implausible"),
        ({"reservoir": STORAGE_ONLY}, "level_without_curve"),
        ({"release": []}, "release_count_invalid"),
        ({"release": "1,200"}, "release_invalid"),
        ({"release": -5}, "release_invalid"),
        ({"release": pd.Series([50], [START + pd.Timedelta(hours=1)])}, "plan_misaligned"),
        ({"release": INFLOW}, "flow_table_invalid"),
        ({"inflow": INFLOW.rename(columns={"inflow_m3s": "outflow_m3s"})}, "flow_table_invalid"),
        ({"inflow": INFLOW[:1]}, "inflow_too_short"),
        ({"inflow": INFLOW.assign(inflow_m3s=INFLOW.inflow_m3s.mask(HOURS == 18, -9999))}, "cell_empty"),
        ({"inflow": pd.concat([INFLOW, INFLOW[3:4].assign(inflow_m3s=1)])}, "time_repeated"),
    ],
)
def test_mistake_is_refused_by_its_cause(options, code):
    with raises_input_error(f"reservoirs.{code}"):
        route_flood(**options)


def test_command_writes_a_row_for_each_inflow_row_and_compares_plans(run_command, reservoir_path, tmp_path):
    INFLOW.to_csv(tmp_path / "inflow.csv", index=False)
    options = "--level", 104, "--release", "free", "--release", "100/12h,300", "--language", "zh"
    exit_code, _, errors = run_command(
        "route", reservoir_path, tmp_path / "inflow.csv", *options, "--out", tmp_path / "out"
    )
    assert exit_code == 0, errors
    table = pd.read_csv(tmp_path / "out/routing.csv", parse_dates=["time"])
    assert list(table) == ["time", "inflow_m3s", "release_m3s", "storage_m3", "level_m"]
    assert table.time.tolist() == INFLOW.time.tolist()
    np.testing.assert_allclose(table.release_m3s, 60 * (table.level_m - 102) ** 1.5, atol=2)
    assert pd.read_csv(tmp_path / "out/plans.csv").chance_design.tolist() == [0, 1]
    assert "库水位（m）" in (page := (tmp_path / "out/report.html").read_text("utf-8"))
    assert "<b>Synthetic" not in page
    sheets = pd.read_excel(tmp_path / "out/tables.xlsx", sheet_name=None, engine="calamine")
    assert [header for sheet in sheets.values() for header in sheet if header.isascii()] == []


def test_every_member_of_a_forecast_conserves_its_volume_from_the_observed_flow(forecast):
    routing = floodfan.route(STORAGE_ONLY, forecast, storage_m3=1e9, release=10)
    flow_m3s = np.insert(forecast.members.to_numpy(), 0, forecast.history.flow_m3s[-1], axis=0)
    np.testing.assert_allclose(routing.storage_m3.iloc[-1], 1e9 + np.trapezoid(flow_m3s - 10, dx=6 * 3600, axis=0))
    assert routing.table.time.tolist() == [forecast.issued, *forecast.members.index]
    assert routing._repr_html_().count("<tr>") == len(routing.table) + 1


def test_saved_forecast_gives_the_same_members_and_carries_its_status(scheme, basin, rising_time, tmp_path):
    forecast = scheme.forecast(basin.until(rising_time), now=rising_time + pd.Timedelta(days=3))
    save_forecast(forecast, tmp_path / "forecast", include_pages=False)
    reservoir = build_reservoir(2e7, levels_m=LEVELS_M)
    routing = route_flood(tmp_path / "forecast", reservoir)
    np.testing.assert_allclose(routing.level_m, route_flood(forecast, reservoir).level_m, atol=1e-6)
    assert "reservoirs.inflow_caution" in list_codes([routing.verdict.headline_message])
    routing.save(tmp_path / "routing")
    summary = json.loads((tmp_path / "routing/routing.json").read_bytes())
    assert (summary["status"], summary["warnings"][0]["code"]) == ("stale", "stale_data")
    members = pd.read_csv(tmp_path / "routing/level_members.csv", index_col="time")
    assert members.shape[1] == summary["member_count"] == forecast.members.shape[1]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "routing/routing.csv").level_m, members.median(axis=1))
