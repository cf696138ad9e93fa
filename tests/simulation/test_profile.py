from dataclasses import replace

import numpy as np
import pytest
from pretrained_forecasters import LAYOUTS, build_case, build_true_parameters, replace_rows

from floodfan.hydrology.parameters import ParameterSets
from floodfan.simulation.members import MemberParameters
from floodfan.simulation.profile import MAX_UNIT_STEPS, fit_profile


def fit_profile_with_lag(layout_name, lag_h):
    parameters = MemberParameters(
        *(
            ParameterSets.from_mapping(dict(zip(sets.names, sets.values[0], strict=True)) | {"L": lag_h})
            for sets in build_true_parameters(LAYOUTS[layout_name])
        )
    )
    return fit_profile(build_case(layout_name).forecaster.record, parameters)


def test_time_unit_grows_by_two_ninths_of_added_lag():
    added_lag_steps = 27
    short, long = (fit_profile_with_lag("routed", 3 * lag_steps).unit_steps for lag_steps in (2, 2 + added_lag_steps))
    assert long - short == 6


@pytest.mark.parametrize(
    ("layout_name", "lag_h", "expected_steps"), [("daily", 0, 1), ("daily", 900, 3), ("ten_minutes", 8, MAX_UNIT_STEPS)]
)
def test_time_unit_is_bounded(layout_name, lag_h, expected_steps):
    assert fit_profile_with_lag(layout_name, lag_h).unit_steps == expected_steps


def test_normalized_rain_over_flow_is_inverse_runoff_ratio():
    forecaster = build_case("daily").forecaster
    record = forecaster.record
    rain_m3 = record.rain_mm.sum() * record.area_km2 * 1000
    runoff_m3 = record.flow_m3s.sum() * 86_400
    assert record.rain_mm.mean() * forecaster.profile.rain_per_mm == pytest.approx(rain_m3 / runoff_m3)


def test_only_area_signature_depends_on_basin_size():
    forecaster = build_case("daily").forecaster
    record = forecaster.record
    larger = replace(record, area_km2=64 * record.area_km2, flow_m3s=64 * record.flow_m3s)
    expected = forecaster.profile.signatures | {"log_area": np.log(larger.area_km2)}
    assert fit_profile(larger, forecaster.member_parameters).signatures == pytest.approx(expected)


def test_block_starts_are_independent_of_first_row():
    basin, forecaster = build_case("routed")
    rows = np.arange(100, 120)
    shifted_starts = forecaster.profile.find_block_starts(basin.select_rows(slice(7, None)), rows - 7)
    np.testing.assert_array_equal(shifted_starts + 7, forecaster.profile.find_block_starts(basin, rows))


def test_month_outside_record_has_mean_rain():
    forecaster = build_case("ten_minutes").forecaster
    np.testing.assert_allclose(forecaster.profile.monthly_rain_mm[3:], forecaster.record.rain_mm.mean())


@pytest.mark.parametrize(
    ("rows", "flow_m3s"), [(slice(None), 5.0), (slice(10, None), 0.0), (slice(None, None, 2), np.nan)]
)
def test_degenerate_flow_gives_bounded_signatures(rows, flow_m3s):
    forecaster = build_case("daily").forecaster
    profile = fit_profile(replace_rows(forecaster.record, rows, flow_m3s=flow_m3s), forecaster.member_parameters)
    assert max(map(abs, profile.signatures.values())) < 20
