"""Back-calculated inflow against the known inflow of synthetic pools."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_pools import BASE_FLOW_M3S, BASIN_AREA_KM2, generate_pool

from floodfan import read_basin
from floodfan.domain.observations import EMPTY_SPANS, Spans
from floodfan.preprocessing.pool_inflow import average_release

HOUR_S = 3600
POOL = generate_pool(seed=1, days=70, surface_km2=30)
FLOOD_ROWS = max(POOL.flood_rows, key=lambda rows: POOL.inflow_m3s[rows].max())
PEAK_ROW = FLOOD_ROWS.start + int(POOL.inflow_m3s[FLOOD_ROWS].argmax())
DRY_ROW = 400


def compute_inflow(table):
    return read_basin(table, area_km2=BASIN_AREA_KM2).flow_m3s


def build_damaged_table(seed):
    """Return a record with wind, typos, gaps in both series, and readings off the hour."""
    rng = np.random.default_rng(seed)
    table = generate_pool(seed=seed, days=60, surface_km2=30, wind_cm=1).table
    table.loc[rng.choice(len(table), 10), "storage_m3"] *= rng.choice([0, 0.9, 1.1, 10], 10)
    for column in ("storage_m3", "release_m3s"):
        for start in rng.choice(len(table), 8):
            table.loc[start : start + rng.integers(40), column] = np.nan
    extra = table.sample(60, random_state=seed).assign(rain_mm=np.nan, pet_mm=np.nan)
    extra["time"] -= pd.to_timedelta(rng.integers(1, 59, len(extra)), "min")
    return pd.concat([table, extra[extra.time > table.time[0]]]).sort_values("time", ignore_index=True)


@pytest.fixture(scope="module")
def inflow_m3s():
    return compute_inflow(POOL.table)


def test_low_flow_noise_is_a_fifth_of_plain_differencing(inflow_m3s):
    is_low = (POOL.inflow_m3s < 40) & (np.arange(len(inflow_m3s)) > 48)
    plain_m3s = POOL.table.storage_m3.diff() / HOUR_S + POOL.table.release_m3s.shift()
    errors = [np.sqrt(np.nanmean((values - POOL.inflow_m3s)[is_low] ** 2)) for values in (inflow_m3s, plain_m3s)]
    assert errors[0] < errors[1] / 5


def test_peak_keeps_its_size_and_time(inflow_m3s):
    assert inflow_m3s[FLOOD_ROWS].max() == pytest.approx(POOL.inflow_m3s[PEAK_ROW], rel=0.06)
    assert abs(FLOOD_ROWS.start + inflow_m3s[FLOOD_ROWS].argmax() - PEAK_ROW) <= 1


def test_subdaily_inflow_is_that_at_the_label_and_not_the_mean_before_it():
    pool = generate_pool(seed=1, days=70, surface_km2=2, sensor_cm=0)
    hours = np.arange(len(pool.table))[FLOOD_ROWS]
    centroid_h = np.average(hours, weights=compute_inflow(pool.table)[FLOOD_ROWS])
    assert centroid_h == pytest.approx(np.average(hours, weights=pool.inflow_m3s[FLOOD_ROWS]), abs=0.2)  # not 0.5


@settings(max_examples=8, derandomize=True, deadline=None)
@given(seed=st.integers(0, 1000), surface_km2=st.floats(3, 60), wind_cm=st.floats(0, 1))
def test_volume_equals_storage_change_plus_release(seed, surface_km2, wind_cm):
    pool = generate_pool(seed=seed, days=60, surface_km2=surface_km2, wind_cm=wind_cm)
    inflow_m3s = compute_inflow(pool.table)[1:]
    expected_m3 = pool.storage_m3[-1] - pool.storage_m3[0] + HOUR_S * pool.table.release_m3s[:-1].sum()
    assert np.nanmin(inflow_m3s) >= 0
    assert HOUR_S * np.nansum(inflow_m3s) == pytest.approx(expected_m3, rel=2e-3, abs=0.06 * pool.surface_m2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("step", ["1h", "6h", "1d"])
def test_later_readings_change_no_earlier_inflow(seed, step, tmp_path):
    table = build_damaged_table(seed)
    (tmp_path / "basin.toml").write_text(f'area_km2 = 3000\nfiles = "data.csv"\nstep = "{step}"', "utf-8")

    def read_until(end):
        table[table.time <= end].to_csv(tmp_path / "data.csv", index=False)
        return read_basin(tmp_path / "basin.toml")

    whole = read_until(table.time.max())
    part = read_until(table.time[0] + pd.Timedelta(days=21 + 12 * seed))
    assert np.isfinite(part.flow_m3s).mean() > 0.4
    for name in ("flow_m3s", "storage_m3", "release_m3s"):
        np.testing.assert_allclose(getattr(part, name), getattr(whole, name)[: len(part)], rtol=1e-9, atol=1e-9)


def test_readings_older_than_a_month_have_no_effect(inflow_m3s):
    first_row = 30 * 24
    later_m3s = compute_inflow(POOL.table[first_row:])
    np.testing.assert_allclose(later_m3s[first_row:], inflow_m3s[2 * first_row :], rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("row", [3, DRY_ROW, PEAK_ROW - 2, PEAK_ROW + 20])
@pytest.mark.parametrize("typo_m", [1, -1, 10, -30])
def test_mistyped_level_is_withheld(inflow_m3s, row, typo_m):
    table = POOL.table.copy()
    table.loc[row, "storage_m3"] += typo_m * POOL.surface_m2
    differences_m3s = compute_inflow(table) - inflow_m3s
    assert np.isnan(differences_m3s[row])
    assert np.nanmax(abs(differences_m3s)) < 60 + 0.15 * POOL.inflow_m3s[row]


@pytest.mark.parametrize(("factor", "row_count"), [(0, 30), (1.05, 2), (1.05, 2000)])
def test_repeated_outlier_or_new_datum_makes_no_flood(factor, row_count):
    table = POOL.table.copy()
    table.loc[DRY_ROW : DRY_ROW + row_count - 1, "storage_m3"] *= factor
    assert np.nanmax(compute_inflow(table)[DRY_ROW : DRY_ROW + 70]) < 4 * BASE_FLOW_M3S


def test_flood_without_recorded_rain_is_confirmed_by_the_next_reading(inflow_m3s):
    unforced_m3s = compute_inflow(POOL.table.assign(rain_mm=0.0))[FLOOD_ROWS]
    assert np.isnan(unforced_m3s).sum() <= 2
    assert np.nanmax(unforced_m3s) == pytest.approx(inflow_m3s[FLOOD_ROWS].max(), rel=0.03)


def test_mean_over_a_missed_peak_is_not_given_as_the_inflow_after_it():
    table = POOL.table.copy()
    table.loc[PEAK_ROW - 6 : PEAK_ROW + 14, "storage_m3"] = np.nan
    inflow_m3s = compute_inflow(table)
    assert np.isnan(inflow_m3s[PEAK_ROW - 6 : PEAK_ROW + 16]).all()
    assert inflow_m3s[PEAK_ROW + 17] == pytest.approx(POOL.inflow_m3s[PEAK_ROW + 17], abs=150)


def test_readings_every_six_hours_give_the_inflow_at_their_own_rows():
    table = POOL.table.assign(storage_m3=POOL.table.storage_m3.where(POOL.table.index % 6 == 2))
    inflow_m3s = compute_inflow(table)
    assert np.isfinite(inflow_m3s).sum() == table.storage_m3.count() - 2
    assert np.nanmean(inflow_m3s) == pytest.approx(POOL.inflow_m3s.mean(), rel=0.02)


def test_gate_that_moves_between_reports_makes_no_spike():
    storage_m3 = 5e7 + HOUR_S * (50 * np.arange(100) - 400 * np.maximum(np.arange(100) - 59.3, 0))
    table = POOL.table[:100].assign(storage_m3=storage_m3, release_m3s=np.where(np.arange(100) < 60, 0, 400))
    np.testing.assert_allclose(compute_inflow(table)[1:], 50)


def test_blank_release_is_held_for_a_day_and_is_never_zero(inflow_m3s):
    table = POOL.table.copy()
    table.loc[DRY_ROW : DRY_ROW + 60, "release_m3s"] = np.nan
    basin = read_basin(table, area_km2=BASIN_AREA_KM2)
    assert (basin.release_m3s[DRY_ROW : DRY_ROW + 25] == table.release_m3s[DRY_ROW - 1]).all()
    assert np.isnan(basin.flow_m3s[DRY_ROW + 25 : DRY_ROW + 62]).all()


def test_release_that_is_reported_only_when_it_changes_is_held():
    release_m3s = np.repeat([10.0, 30, 0, 20], [50, 170, 300, 80])
    storage_m3 = 5e7 + HOUR_S * np.r_[0, (25 - release_m3s[:-1]).cumsum()]
    reported_m3s = np.where(np.diff(release_m3s, prepend=-1) != 0, release_m3s, np.nan)
    table = POOL.table[:600].assign(storage_m3=storage_m3, release_m3s=reported_m3s)
    np.testing.assert_allclose(compute_inflow(table)[1:], 25)


def test_steadily_rising_release_is_linear_between_reports():
    times_s = HOUR_S * np.arange(5)
    release = average_release(Spans(times_s, times_s, np.array([10.0, 10, 20, 40, 80])), EMPTY_SPANS, times_s)
    np.testing.assert_array_equal(release.late_m3s, [np.nan, 10, 10, 30, 60])


def test_evaporation_from_the_pool_is_not_deducted_from_a_later_flood():
    net_m3s = np.r_[np.full(90, -2.0), 0, 40, 300, 120, 30, np.zeros(5)]
    table = pd.DataFrame({"time": pd.date_range("2020-01-01", periods=100), "rain_mm": 30.0 * (net_m3s > 30)})
    table = table.assign(pet_mm=5, storage_m3=5e8 + 86_400 * net_m3s.cumsum(), release_m3s=0)
    assert np.nansum(compute_inflow(table)) == pytest.approx(490, abs=10)
