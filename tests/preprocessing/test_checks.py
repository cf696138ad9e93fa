import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error

from floodfan import read_basin
from floodfan.demo import AREA_KM2, synthetic
from floodfan.io.records import read_recent_basin
from floodfan.preprocessing.checks import (
    SUSPECT_SHIFT_EVIDENCE,
    find_rain_shift,
    validate_compatible,
    validate_lag,
    validate_overlap,
)
from floodfan.utils.messages import Message

HOURS_S = 3600 * np.arange(8)
ROUNDED_RAIN = pd.Series([0.5, 1, 1.5, 2], HOURS_S[:4])


@pytest.fixture(scope="module")
def hourly_table():
    return synthetic.generate_weather(days=400, step_h=1, seed=1)


@pytest.fixture(scope="module")
def daily_pet_mm(hourly_table):
    """Each day's total, repeated in all of its hours."""
    return hourly_table.pet_mm.groupby(hourly_table.index.date).transform("sum")


def validate_update(table, fitted):
    basin = read_recent_basin(table, fitted)
    validate_compatible(basin, fitted)
    validate_lag(basin, fitted)


def test_daily_evaporation_repeated_in_every_hour_is_rejected(hourly_table, daily_pet_mm):
    with raises_input_error("records.daily_evaporation_too_large"):
        read_basin(hourly_table.assign(pet_mm=daily_pet_mm), area_km2=300)


def test_repeated_daily_evaporation_is_accepted_as_rate(hourly_table, daily_pet_mm):
    table = hourly_table.drop(columns="pet_mm").assign(**{"pet (mm/d)": daily_pet_mm})
    assert read_basin(table, area_km2=300).pet_mm.sum() == pytest.approx(hourly_table.pet_mm.sum())


@pytest.mark.parametrize(
    ("transform", "area_km2", "code"),
    [
        (lambda table: table.tz_localize("UTC"), 300, "records.utc_offset_mismatch"),
        (lambda table: table.shift(freq="30min"), 300, "records.phase_mismatch"),
        (lambda table: table.resample("6h").sum(), 300, "records.step_mismatch"),
        (lambda table: table.assign(pet_mm=1.0), 300, "records.evaporation_mismatch"),
        (lambda table: table.assign(upstream_m3s=1.0), 300, "records.inflows_mismatch"),
        (lambda table: table, 30, "records.area_mismatch"),
    ],
)
def test_basin_that_differs_from_fitted_record_is_rejected(hourly_table, transform, area_km2, code):
    fitted = read_basin(hourly_table.tz_localize("+08:00"), area_km2=300)
    recent = read_basin(transform(hourly_table[-48:]), area_km2=area_km2)
    with raises_input_error(code):
        validate_compatible(recent, fitted)


def test_flows_in_another_unit_are_rejected(leaf_at_eight, fitted_at_eight):
    table = leaf_at_eight["1959-08-01":"1959-09-30"]
    with raises_input_error("records.flow_unit_mismatch"):
        validate_update(table.assign(flow_m3s=table.flow_m3s * 35.3), fitted_at_eight)


@pytest.mark.parametrize(
    ("first_day", "code"),
    [("1959-09-10", "records.values_repeated_with_shift"), ("1960-03-01", "records.rain_lag_changed")],
    ids=["overlapping", "unseen"],
)
@pytest.mark.parametrize(("shift_days", "shift_code"), [(1, "records.later_by"), (-1, "records.earlier_by")])
def test_later_rain_with_another_convention_is_rejected(
    leaf_at_eight, fitted_at_eight, first_day, code, shift_days, shift_code
):
    validate_update(leaf_at_eight[first_day:"1961-02-21"], fitted_at_eight)
    shifted = leaf_at_eight.assign(rain_mm=leaf_at_eight.rain_mm.shift(shift_days))
    with raises_input_error(code, shift=Message(shift_code, hours=24)):
        validate_update(shifted[first_day:"1961-02-21"], fitted_at_eight)


@pytest.mark.parametrize("day_count", [20, 60, 200])
def test_no_shift_is_found_in_any_window_of_consistent_record(leaf_table, day_count):
    basin = read_basin(leaf_table, area_km2=AREA_KM2)
    fitted = basin.head(1500)
    windows = (basin.select_rows(slice(row, row + day_count)) for row in range(1500, len(basin) - day_count, 15))
    assert max(find_rain_shift(window, fitted).evidence for window in windows) < SUSPECT_SHIFT_EVIDENCE


def test_rounded_values_that_recur_after_known_ones_are_accepted():
    validate_overlap("later", "rain_mm", ROUNDED_RAIN.set_axis(HOURS_S[4:]), ROUNDED_RAIN, 3600)


def test_repeated_values_that_conflict_with_known_ones_are_rejected():
    with raises_input_error("records.values_repeated_with_shift", shift=Message("records.later_by", hours=1)):
        validate_overlap("later", "rain_mm", ROUNDED_RAIN.set_axis(HOURS_S[1:5]), ROUNDED_RAIN, 3600)
