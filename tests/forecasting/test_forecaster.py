"""The invariants of the forecast engine, for every layout of a basin."""

import subprocess
import sys

import numpy as np
import pytest
from known_basins import AREA_KM2, replace_values
from pretrained_forecasters import (
    LAYOUTS,
    build_case,
    build_forecaster,
    build_storm,
    build_true_parameters,
    create_latest_engine,
    inject_later_faults,
    issue_members,
    replace_rows,
)

import floodfan
from floodfan.simulation.driver import Driver
from floodfan.simulation.ensemble import ManualOverrides

LEADS = 1, 2, 7


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_issue_is_independent_of_later_data(layout_name):
    case = build_case(layout_name)
    basin = inject_later_faults(case)
    rows = case.rising_row + np.array([-1, 0])
    expected = [issue_members(create_latest_engine(case.forecaster, basin, row), row, LEADS) for row in rows]
    np.testing.assert_array_equal(issue_members(case.forecaster.create_engine(basin), rows, LEADS), expected)


@pytest.mark.parametrize("layout_name", ["snow", "routed"])
def test_observed_rain_uses_no_later_flow_and_no_weather_after_valid_time(layout_name):
    case = build_case(layout_name)
    row = case.rising_row
    altered = replace_rows(case.basin, slice(row + 1, None), flow_m3s=1.0)
    altered = replace_rows(altered, slice(row + 3, None), rain_mm=9.0, pet_mm=2.0, temp_c=5.0, upstream_m3s=99.0)
    members, expected = (
        issue_members(case.forecaster.create_engine(basin), row, LEADS, "observed") for basin in (altered, case.basin)
    )
    np.testing.assert_array_equal(members[:2], expected[:2])


@pytest.mark.parametrize("rain", ["unknown", "observed"])
def test_lead_is_independent_of_other_leads(rain):
    basin, forecaster = build_case("daily")
    engine = forecaster.create_engine(basin)
    rows = np.arange(1100, 1140)
    expected = issue_members(engine, rows, range(1, 21), rain)[:, [2]]
    np.testing.assert_array_equal(issue_members(engine, rows, [3], rain), expected)


@pytest.mark.parametrize("rain", ["unknown", "observed"])
def test_issue_is_independent_of_batch(rain):
    case = build_case("segmented")
    basin = inject_later_faults(case)
    engine = case.forecaster.create_engine(basin)
    rows = np.flatnonzero(~basin.inter_segment_mask)[-300:]
    expected = issue_members(engine, rows, LEADS, rain)[::37]
    np.testing.assert_array_equal([issue_members(engine, row, LEADS, rain) for row in rows[::37]], expected)


class TestExtremeData:
    @pytest.fixture(scope="class", params=["daily", "ten_minutes"])
    @staticmethod
    def case(request):
        case = build_case(request.param)
        return case._replace(forecaster=case.forecaster.with_checkpoints())

    def issue_without_future_rain(self, case, basin):
        """Return the members one time unit after the rising row."""
        lead = case.forecaster.profile.unit_steps
        engine = create_latest_engine(case.forecaster, basin, case.rising_row)
        return issue_members(engine, case.rising_row, [lead], build_storm(0, lead))[0]

    def simulate_without_future_rain(self, case, basin):
        """Return the true model's flow through `basin`, until one time unit after the rising row."""
        end_row = case.rising_row + 1
        basin = replace_rows(basin, slice(end_row, None), rain_mm=0.0)
        driver = Driver(basin.head(end_row + case.forecaster.profile.unit_steps))
        model = driver.build_model(case.forecaster.member_parameters.xinanjiang.select_members(slice(1)))
        return driver.simulate_flow(model)[:, 0]

    @pytest.mark.parametrize(("series", "value"), [("flow_m3s", np.nan), ("rain_mm", np.nan), ("rain_mm", 0.0)])
    def test_interval_covers_true_flow_if_one_series_has_failed(self, case, series, value):
        basin = replace_rows(case.basin, slice(len(case.forecaster.record), None), **{series: value})
        members = self.issue_without_future_rain(case, basin)
        true_m3s = self.simulate_without_future_rain(case, case.basin)[-1]
        assert 0.85 * members.min() < true_m3s < members.max()  # the steepest rise is often a storm's last

    def test_dry_river_without_rain_stays_dry(self, case):
        basin = replace_rows(case.basin, slice(len(case.forecaster.record), None), rain_mm=0.0, flow_m3s=0.0)
        assert np.median(self.issue_without_future_rain(case, basin)) < 0.005 * case.forecaster.profile.mean_flow_m3s

    def test_flood_twenty_times_record_follows_true_model(self, case):
        profile = case.forecaster.profile
        row = case.rising_row
        rain_mm = 25 * profile.max_flow_m3s / case.basin.m3s_per_mm
        basin = replace_rows(case.basin, slice(row - 4 * profile.unit_steps + 1, row + 1), rain_mm=rain_mm)
        true_m3s = self.simulate_without_future_rain(case, basin)
        basin = replace_rows(basin, slice(row - 90, row + 1), flow_m3s=true_m3s[row - 90 : row + 1])
        assert np.median(self.issue_without_future_rain(case, basin)) == pytest.approx(true_m3s[-1], rel=0.5)


class TestGaugedRecord:
    """The fitted record has five rain gauges, one of which has a spike. The observations follow that record."""

    @pytest.fixture(scope="class")
    @staticmethod
    def engines(gauged_river):
        table = replace_values(gauged_river[:803], gauged_river.index[790], "rain_A_mm", 400.0)
        basin = floodfan.read_basin(table, area_km2=AREA_KM2)
        forecaster = build_forecaster(basin.head(800), build_true_parameters(LAYOUTS["daily"])).with_checkpoints()
        recent = forecaster.create_engine(basin.select_rows(slice(800, None)), first_issue_row=2)
        return recent, forecaster.create_engine(basin)

    def test_spin_up_is_screened(self, engines):
        recent, whole = engines
        np.testing.assert_allclose(issue_members(recent, 2, LEADS), issue_members(whole, 802, LEADS), rtol=1e-3)

    def test_recent_rows_resume_from_checkpoint_of_record(self, engines):
        assert engines[0].simulated_step_count < 50


def test_zero_inflow_routes_to_zero():
    basin, forecaster = build_case("routed")
    models = forecaster.member_parameters.list_models()
    np.testing.assert_array_equal([model.route_inflow(Driver(basin), np.zeros((1, 200, 1))) for model in models], 0)


@pytest.fixture(scope="module")
def release_members():
    """The (lead, member) flow over three days without rain, after ten dry days with the same release of 900 m³/s."""
    basin, forecaster = build_case("routed")
    row = len(basin) - 1
    basin = replace_rows(basin, slice(row - 80, None), rain_mm=0.0, upstream_m3s=900.0)
    driver = Driver(basin)
    true_m3s = driver.simulate_flow(driver.build_model(forecaster.member_parameters.xinanjiang))[:, 0]
    basin = replace_rows(basin, slice(row - 80, None), flow_m3s=true_m3s[row - 80 :])
    overrides = ManualOverrides(inflow_m3s=np.full((24, 1), 900.0))
    engine = create_latest_engine(forecaster, basin, row)
    return issue_members(engine, row, range(1, 25), build_storm(0, 24), overrides=overrides)


def test_median_follows_stated_release(release_members):
    np.testing.assert_allclose(np.median(release_members, axis=1), 900, rtol=0.07)


def test_member_noise_makes_no_peak_in_steady_release(release_members):
    assert np.median(release_members.max(0)) < 1.08 * 900


def test_forecast_does_not_import_jax(scheme_directory, table, tmp_path):
    table["2004-01-01":"2004-01-10"].to_csv(tmp_path / "recent.csv")
    script = (
        "import sys, floodfan; floodfan.load(sys.argv[1]).forecast(sys.argv[2], rain=['unknown', '20mm/1d']); "
        "print(sorted({'jax', 'jaxlib', 'optax'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, scheme_directory, tmp_path / "recent.csv"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "[]"
