from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from hypothesis import given
from hypothesis import strategies as st
from known_basins import AREA_KM2, generate_known_table
from scipy.signal import find_peaks

from floodfan import read_basin
from floodfan.domain.floods import describe_skipped_floods, find_floods, find_prominent_peaks, resolve_listed_floods
from floodfan.io.records import read_flood_list
from floodfan.utils.messages import Message

STORMS_MM = {"1983-07-21 21:00": 30, "1983-08-10 03:00": 10, "1983-09-02 12:00": 20}


@pytest.fixture
def storms():
    """Three bursts of rain, each followed 6 hours later by a peak of 10 m³/s per mm."""
    times = pd.date_range("1983-07-01", "1983-10-01", freq="h", name="time")
    table = pd.DataFrame({"rain_mm": 0.0, "pet_mm": 0.1}, times)
    table.loc[pd.to_datetime(list(STORMS_MM)), "rain_mm"] = list(STORMS_MM.values())
    relative_time = np.arange(200) / 6
    unit_hydrograph = 10 * relative_time * np.exp(1 - relative_time)
    return table.assign(flow_m3s=2 + np.convolve(table.rain_mm, unit_hydrograph)[: len(table)])


def detect_floods(table, count):
    return find_floods(read_basin(table, area_km2=500), count, first_row=0)


def resolve_periods(table, *periods):
    basin = read_basin(table, area_km2=500)
    return resolve_listed_floods(basin, read_flood_list(periods), warm_up_end_row=48, first_row=0)


def test_largest_floods_are_named_by_their_start(storms):
    assert [flood.name for flood in detect_floods(storms, 2)] == ["1983072120", "1983090211"]


def test_flood_contains_its_rain_peak_and_recession(storms):
    for flood, rain_mm in zip(detect_floods(storms, 50), STORMS_MM.values(), strict=True):
        rows = storms.iloc[flood.rows]
        assert rows.rain_mm.sum() == rain_mm
        assert rows.flow_m3s.max() == pytest.approx(2 + 10 * rain_mm)
        assert rows.flow_m3s.iloc[-1] <= 2 + rain_mm < rows.flow_m3s.iloc[-2]


@pytest.mark.parametrize(
    ("column", "gap", "expected_code"),
    [
        ("flow_m3s", slice("1983-07-22 00:00", "1983-07-22 08:00"), "records.flood_flow_gap"),
        ("rain_mm", slice("1983-07-15", "1983-07-19"), "records.flood_after_rain_gap"),
    ],
)
def test_skipped_large_flood_is_reported(storms, column, gap, expected_code):
    smallest_flood = detect_floods(storms, 3)[1]
    storms.loc[gap, column] = np.nan
    assert "19830721" not in [flood.name[:8] for flood in detect_floods(storms, 3)]
    skipped = describe_skipped_floods(read_basin(storms, area_km2=500), [smallest_flood], first_row=0)[0]
    assert skipped.parameters["time"].normalize() == pd.Timestamp("1983-07-22")
    assert skipped.parameters["defect"].code == expected_code


def test_gap_in_recession_does_not_exclude_flood(storms):
    storms.loc["1983-07-22 12:00":"1983-07-22 17:00", "flow_m3s"] = np.nan
    assert detect_floods(storms, 1)[0].name == "1983072120"


def test_unfinished_flood_is_skipped_and_reported(storms):
    basin = read_basin(storms[:"1983-09-02 20:00"], area_km2=500)
    floods = find_floods(basin, 3, first_row=0)
    assert [flood.name[:8] for flood in floods] == ["19830721", "19830810"]
    expected = Message(
        "records.skipped_flood",
        peak_m3s=202,
        time=pd.Timestamp("1983-09-02 18:00"),
        defect=Message("records.flood_unfinished"),
    )
    assert describe_skipped_floods(basin, floods, first_row=0) == (expected,)


@given(st.integers(0, 2**32), st.sampled_from([1, 6, 24]))
def test_floods_are_disjoint_and_rise_to_a_peak(seed, step_h):
    basin = read_basin(generate_known_table(days=200, step_h=step_h, seed=seed), area_km2=AREA_KM2)
    floods = find_floods(basin, 10, first_row=20)
    assert floods[0].first_row >= 20
    assert all(earlier.end_row <= later.first_row for earlier, later in pairwise(floods))
    assert all(basin.flow_m3s[flood.rows].argmax() > 0 for flood in floods)


def test_listed_flood_includes_both_ends_and_one_after_record_is_omitted(storms):
    (flood,) = resolve_periods(storms, (1984072120, 1984072608), (1983072120, "1983-07-26 08:00"))
    assert flood.name == "1983072120"
    assert storms.index[flood.rows][-1] == pd.Timestamp("1983-07-26 08:00")


@pytest.mark.parametrize("day", ["1983-07-22", "1983/7/22", 19830722, "1983年7月22日"])
def test_bare_end_date_includes_whole_day(storms, day):
    (flood,) = resolve_periods(storms, ("1983-07-21", day))
    assert storms.index[flood.rows][-1] == pd.Timestamp("1983-07-22 23:00")


@pytest.mark.parametrize(
    ("periods", "code"),
    [
        ([(1938072120, 1938072608)], "records.listed_flood_before_record"),
        ([(1983072120, 1983092608)], "records.listed_flood_too_long"),
        ([(1983070108, 1983070408)], "records.listed_flood_in_warm_up"),
        ([(1983072120, 1983072608), (1983072408, 1983072808)], "records.listed_floods_overlap"),
        ([(1983072108, 1983072200)], "records.flood_peak_at_boundary"),
        ([(1983071008, 1983071208)], "records.flood_too_few_flows"),
        ([(1983072608, 1983072120)], "records.listed_flood_reversed"),
        ([1983072120, 1983072608], "records.flood_list_not_pairs"),
    ],
)
def test_unusable_listed_flood_is_rejected(storms, periods, code):
    with raises_input_error(code):
        resolve_periods(storms, *periods)


@pytest.mark.parametrize("max_distance", [1, 7, 5000])
@pytest.mark.parametrize("seed", range(5))
def test_prominent_peaks_equal_scipys(seed, max_distance):
    rng = np.random.default_rng(seed)
    heights = np.exp(np.convolve(rng.standard_normal(2000), np.ones(1 + 4 * seed), "same") / 2) - 0.4
    expected, _ = find_peaks(heights, height=1e-9, prominence=0.5 * heights, wlen=2 * max_distance + 1)
    assert len(expected) > 3
    np.testing.assert_array_equal(find_prominent_peaks(heights, 0.5, max_distance), expected)
