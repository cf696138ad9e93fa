import numpy as np
import pytest
from pretrained_forecasters import build_case, replace_rows

from floodfan.fitting.fault_injection import inject_faults, label_faults


def inject_into_case(layout_name, rate_factor, seed=1):
    basin, forecaster = build_case(layout_name)
    return basin, inject_faults(basin, forecaster.profile, rate_factor, np.random.default_rng(seed))


def stack_series(basin):
    return np.array([basin.rain_mm, basin.flow_m3s])


def test_zero_rate_changes_no_value():
    np.testing.assert_array_equal(*map(stack_series, inject_into_case("daily", 0)))


def test_input_record_is_not_modified():
    expected = stack_series(build_case("daily").basin)
    basin, _ = inject_into_case("daily", 10)
    np.testing.assert_array_equal(stack_series(basin), expected)


def test_same_seed_gives_same_faults():
    np.testing.assert_array_equal(*(stack_series(inject_into_case("daily", 3)[1]) for _ in range(2)))


@pytest.mark.parametrize("fault", ["flow_wrong", "rain_too_high", "rain_missed"])
def test_each_label_marks_small_fraction_of_steps(fault):
    basin, faulty = inject_into_case("daily", 3)
    assert 0.002 < getattr(label_faults(faulty, basin, build_case("daily").forecaster.profile), fault).mean() < 0.2


def test_faults_are_more_frequent_in_rain():
    rain_mm = build_case("daily").basin.rain_mm
    is_spiked = np.array([inject_into_case("daily", 5, seed)[1].rain_mm > rain_mm for seed in range(20)])
    assert is_spiked[:, rain_mm > 20].mean() > 2 * is_spiked[:, rain_mm == 0].mean()


def test_missing_flow_stays_missing():
    basin, faulty = inject_into_case("segmented", 30)
    assert np.isnan(faulty.flow_m3s[np.isnan(basin.flow_m3s)]).all()


def test_segments_are_unchanged():
    basin, faulty = inject_into_case("segmented", 30)
    assert faulty.inter_segment_gaps == basin.inter_segment_gaps


def test_rain_spike_reaches_subbasins():
    basin, faulty = inject_into_case("routed", 10)
    is_spiked = faulty.rain_mm > basin.rain_mm
    subbasin_rain_mm = faulty.subbasin_rain_mm[is_spiked]
    subbasin_rain_mm = np.where(np.isnan(subbasin_rain_mm), faulty.rain_mm[is_spiked, None], subbasin_rain_mm)
    np.testing.assert_allclose(subbasin_rain_mm @ [2 / 3, 1 / 3], faulty.rain_mm[is_spiked])


@pytest.mark.parametrize(
    ("series", "value", "expected_counts"),
    [
        ("flow_m3s", 110.0, (0, 0, 0)),
        ("flow_m3s", 130.0, (1, 0, 0)),
        ("flow_m3s", 0.0, (1, 0, 0)),
        ("flow_m3s", np.nan, (0, 0, 0)),
        ("rain_mm", 52.0, (0, 0, 0)),
        ("rain_mm", 500.0, (0, 1, 0)),
        ("rain_mm", 0.0, (0, 0, 6)),  # each step of the window that follows
        ("rain_mm", np.nan, (0, 0, 0)),
    ],
)
def test_only_substantial_errors_are_labelled(series, value, expected_counts):
    basin, forecaster = build_case("daily")
    record = replace_rows(basin, 500, flow_m3s=100.0, rain_mm=50.0)
    labels = label_faults(replace_rows(record, 500, **{series: value}), record, forecaster.profile)
    assert tuple(mask.sum() for mask in labels) == expected_counts
