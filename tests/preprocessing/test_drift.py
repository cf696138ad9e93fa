from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes
from drift import add_dam, reorder_years, scale_series, thin_gauge_network
from known_basins import AREA_KM2, TRUTH, compute_true_level_m, generate_known_table, replace_rain_with_gauges

import floodfan
from floodfan.domain.basin_config import RatingCurve
from floodfan.forecasting.drift import detect_scheme_drift
from floodfan.preprocessing.drift import detect_drift
from floodfan.reports.summaries.drift import describe_drift

CHANGE_TIME = pd.Timestamp("2009-05-10")


@pytest.fixture(scope="module")
def long_table():
    return generate_known_table(days=15 * 365, step_h=24, seed=2)


@pytest.fixture(scope="module")
def long_basin(long_table):
    return floodfan.read_basin(long_table, area_km2=AREA_KM2)


def get_only_change(basin, simulated_m3s=None):
    (change,) = detect_drift(basin, simulated_m3s).changes
    assert change.earliest <= CHANGE_TIME <= change.latest
    return change


@pytest.mark.parametrize(
    ("apply_change", "expected_kind"),
    [
        (scale_series("flow_m3s", 0.6), "rating"),
        (scale_series("rain_mm", 0.7), "rain_gauges"),
        (thin_gauge_network, "rain_gauges"),
        (add_dam, "regulation"),
    ],
)
def test_change_is_dated_and_classified(long_basin, apply_change, expected_kind):
    changed = apply_change(long_basin, long_basin.find_row(CHANGE_TIME), np.random.default_rng(1))
    assert get_only_change(changed).kind == expected_kind


def test_simulation_reveals_a_small_change_and_its_size(long_basin):
    changed = scale_series("flow_m3s", 1.25)(long_basin, long_basin.find_row(CHANGE_TIME), None)
    (finding,) = get_only_change(changed, floodfan.simulate(long_basin, TRUTH)[0].to_numpy()).findings
    assert finding.size == pytest.approx(0.25, abs=0.06)


def test_wet_and_dry_years_are_no_drift(long_basin):
    drier = scale_series("rain_mm", 0.75)(long_basin, long_basin.find_row(CHANGE_TIME), None)
    drier = replace(drier, flow_m3s=floodfan.simulate(drier, TRUTH)[0].to_numpy())
    assert detect_drift(drier).changes == ()
    assert detect_drift(reorder_years(long_basin)).changes == ()


@pytest.mark.parametrize(("factor", "expected"), [(0.7, ("gauge_catch", "B")), (np.nan, ("gauge_count", ""))])
def test_changed_gauge_is_found(long_table, factor, expected):
    table = replace_rain_with_gauges(long_table, ["A", "B", "C", "D"])
    table.loc[CHANGE_TIME:, "rain_B_mm"] *= factor
    change = get_only_change(floodfan.read_basin(table, area_km2=AREA_KM2))
    assert change.kind == "rain_gauges"
    assert (change.findings[0].indicator, change.findings[0].gauge) == expected


def test_shift_of_levels_is_drift_unless_a_dated_curve_has_it(long_basin):
    basin = replace(
        long_basin, level_m=compute_true_level_m(long_basin.flow_m3s) + 0.3 * (long_basin.times >= CHANGE_TIME)
    )
    change = get_only_change(basin)
    assert change.kind == "rating"
    assert change.findings[0].size == pytest.approx(0.3, abs=0.02)

    flows_m3s = np.linspace(0, 20, 200) ** 2
    curves = [
        RatingCurve(level_m=list(compute_true_level_m(flows_m3s) + shift_m), flow_m3s=list(flows_m3s), start=start)
        for shift_m, start in ((0, None), (0.3, CHANGE_TIME.isoformat()))
    ]
    assert detect_drift(replace(basin, config=basin.config.model_copy(update={"rating": curves}))).changes == ()


def test_check_reports_the_change_as_a_caution(long_table):
    table = long_table.assign(
        flow_m3s=long_table.flow_m3s.where(long_table.index < CHANGE_TIME, 0.6 * long_table.flow_m3s)
    )
    assert "drift.finding_volume" in list_codes(floodfan.check(table).verdict.cautions)
    assert "drift.none_found" in list_codes(floodfan.check(long_table).verdict.details)


def test_scheme_is_tested_against_its_own_simulation(scheme):
    record = floodfan.read_basin(generate_known_table(days=11 * 365, step_h=6, seed=1), area_km2=AREA_KM2)
    record = scale_series("flow_m3s", 0.75)(record, record.find_row(CHANGE_TIME), None)
    (change,) = detect_scheme_drift(replace(scheme, forecaster=replace(scheme.forecaster, record=record))).changes
    assert abs(change.time - CHANGE_TIME).days < 90


@pytest.mark.parametrize("name", ["rain_mm", "flow_m3s"])
@pytest.mark.parametrize("value", [0, np.nan])
def test_empty_series_is_untested(long_basin, name, value):
    test = detect_drift(replace(long_basin, **{name: np.full(len(long_basin), float(value))}))
    assert list_codes(describe_drift(test)) == ["drift.untested"]


@pytest.mark.parametrize("row_count", [1, 3 * 365])
def test_short_record_is_untested(long_basin, row_count):
    assert list_codes(describe_drift(detect_drift(long_basin.head(row_count)))) == ["drift.untested"]
