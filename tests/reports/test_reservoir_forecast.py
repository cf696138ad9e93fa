"""The summaries and files of a synthetic reservoir's forecast."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes

import floodfan
from floodfan.domain.release_policies import ReleasePlan
from floodfan.exchange.exported_forecast import read_saved_forecast
from floodfan.exchange.regulated_forecast import read_regulated_forecast
from floodfan.forecasting.pool import forecast_pool
from floodfan.reports.export import save_forecast
from floodfan.reports.overview import build_forecast_row, save_overview
from floodfan.reports.summaries.bulletin import build_bulletin, determine_cycle_alert
from floodfan.reports.summaries.forecast import assess_forecast, build_outlook_row, has_own_warnings
from floodfan.utils.messages import Message


@pytest.fixture
def dam(system_forecast):
    return system_forecast["Dam"]


def hold_release(dam, *, level_m, net_inflow_m3s, label="held", **reservoir_fields):
    """Return `dam` with a steady inflow that exceeds a held release of 20 m³/s by `net_inflow_m3s`."""
    reservoir = dam.pool.reservoir.model_copy(update=reservoir_fields)
    inflow = replace(dam.pool.inflow, flow_m3s=np.full_like(dam.pool.inflow.flow_m3s, 20 + net_inflow_m3s))
    pool = forecast_pool(reservoir, inflow, float(reservoir.level_to_storage(level_m)), {label: ReleasePlan.hold(20.0)})
    return replace(dam, pool=pool)


# The horizon is 48 h, so each 100 m³/s adds 17.3 million m³. The limits are at 75, 92, 126.75 and 143.5 million m³.
@pytest.mark.parametrize(
    ("level_m", "net_inflow_m3s", "expected_color"),
    [(118, 100, "yellow"), (118, 420, "orange"), (118, 520, "red"), (121, -10, "yellow")],
)
def test_color_is_that_of_the_highest_limit_passed(dam, level_m, net_inflow_m3s, expected_color):
    forecast = hold_release(dam, level_m=level_m, net_inflow_m3s=net_inflow_m3s)
    assert determine_cycle_alert(forecast).color == expected_color


@pytest.mark.parametrize(("ratio", "is_expected"), [(1, False), (2, True)])
def test_release_above_any_reported_is_a_warning_without_outlets(dam, ratio, is_expected):
    pool = dam.pool
    curve = pool.reservoir.curve.model_copy(update={"max_release_m3s": None})
    outlets = dict.fromkeys(["capacity", "gated_capacity", "spillway"])
    reservoir = pool.reservoir.model_copy(update={"curve": curve, "rules": [], **outlets})
    plan = ReleasePlan.hold(ratio * np.nanmax(dam.history.release_m3s))
    forecast = replace(dam, pool=forecast_pool(reservoir, pool.inflow, pool.initial_storage_m3, {"plan": plan}))
    codes = list_codes(warning.message for warning in assess_forecast(forecast).warnings)
    assert ("system_reports.release_unverified" in codes) == is_expected


def test_normal_level_has_a_color_only_without_a_flood_limit(dam):
    both = hold_release(dam, level_m=119, net_inflow_m3s=0, levels_m={"normal": 118, "flood_limit": 120}, rules=[])
    only_normal = hold_release(dam, level_m=119, net_inflow_m3s=0, levels_m={"normal": 118}, rules=[])
    assert determine_cycle_alert(both).color in ("plain", "doubt")
    assert determine_cycle_alert(only_normal).color == "yellow"


@pytest.mark.parametrize(
    ("level_m", "net_inflow_m3s", "is_expected"),
    [(118, 100, True), (118, 50, False), (121, -10, False), (121, 10, True)],
)
def test_held_release_is_a_warning_if_the_pool_rises_above_a_limit(dam, level_m, net_inflow_m3s, is_expected):
    forecast = hold_release(dam, level_m=level_m, net_inflow_m3s=net_inflow_m3s)
    assert ("release_assumed" in assess_forecast(forecast).codes) == is_expected


def test_stated_release_is_no_warning(dam):
    forecast = hold_release(dam, level_m=118, net_inflow_m3s=100)
    stated = replace(forecast, request=replace(dam.request, releases={"held": forecast.pool.policy}))
    assert has_own_warnings(forecast)
    assert "release_assumed" not in assess_forecast(stated).codes


def test_pool_beyond_its_curve_is_a_warning(dam):
    assert "beyond_curve" in assess_forecast(hold_release(dam, level_m=126, net_inflow_m3s=900, label="20")).codes


def test_old_readings_and_faults_are_warnings(dam):
    release_m3s = dam.history.release_m3s.copy()
    release_m3s[-2:] = np.nan
    history = replace(dam.history, release_m3s=release_m3s).with_note(Message("pool.dated_readings_early"))
    expected_codes = {"pool_data_suspect", "pool_reading_old", "release_missing"}
    assert expected_codes.isdisjoint(assess_forecast(dam).codes)
    assert expected_codes <= set(assess_forecast(replace(dam, history=history, pool_age_h=6.0)).codes)


@pytest.mark.parametrize(("age_h", "cause"), [(np.inf, "storage_unknown"), (0.0, "release_unknown")])
def test_missing_pool_is_explained_and_gives_no_all_clear(dam, age_h, cause):
    forecast = replace(dam, pool=None, pool_age_h=age_h)
    bulletin = build_bulletin(forecast)
    assert "pool_unknown" in assess_forecast(forecast).codes
    assert f"system_reports.{cause}" in list_codes(bulletin.cautions)
    assert "system_reports.no_pool_forecast" in list_codes([bulletin.lead])
    assert bulletin.alert.color == "doubt"


def test_summaries_lead_with_the_pool(dam):
    codes = list_codes([dam.verdict.headline_message])
    row = build_outlook_row(dam)
    assert codes.index("reservoirs.policy_rules") < codes.index("system_reports.of_inflow")
    assert row["peak_pool_level_m_q50"] == pytest.approx(dam.pool.peak_level_m.median(), abs=0.01)
    assert row["chance_flood_limit"] == (dam.pool.peak_level_m > 120).mean()
    assert row["peak_m3s_q50"] == pytest.approx(dam.peak_m3s.median())


def test_saved_routing_is_read_as_the_regulated_forecast(dam, tmp_path):
    save_forecast(dam, tmp_path, include_pages=False)
    regulated = read_regulated_forecast(tmp_path, read_saved_forecast(tmp_path))
    np.testing.assert_allclose(regulated.table.level_m, dam.pool.level_m.median(axis=1)[1:])
    assert json.loads((tmp_path / "forecast.json").read_bytes())["pool"]["release"] == "rules"

    save_forecast(replace(dam, pool=None), tmp_path, include_pages=False)
    assert not (tmp_path / "routing.csv").exists()


def test_batch_ranks_a_reservoir_by_its_pool(dam, system_forecast, tmp_path):
    forecasts = {"Spring": system_forecast["Spring"], "Dam": hold_release(dam, level_m=118, net_inflow_m3s=520)}
    rows = [
        {"name": name, "status": "ok", "message": "", "folder": name, "page": False, **build_forecast_row(forecast)}
        for name, forecast in forecasts.items()
    ]
    save_overview(pd.DataFrame(rows), tmp_path, fitting=False)
    page = (tmp_path / "overview.html").read_text("utf-8")
    assert rows[1]["chance_record"] == 1
    assert f"{rows[1]['peak_pool_level_m_q50']:.2f} m" in page
    assert page.rindex(">Dam<") < page.rindex(">Spring<")


def test_default_plot_is_the_pool(dam):
    assert floodfan.plot(dam).axes[0].get_ylabel() == str(Message("reservoirs.level_axis"))
