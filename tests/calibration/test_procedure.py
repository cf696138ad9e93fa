import numpy as np
import pytest
from assertions import raises_input_error
from known_basins import AREA_KM2, TRUTH, generate_known_table

import floodfan
from floodfan.api.arguments import prepare_calibration
from floodfan.calibration.flood_marks import resolve_flood_marks
from floodfan.domain.settings import FloodMark

EXTENSION = {"PC": 1.1, "FH": 40.0, "TS": 5.0, "SN": 8.0}
TABLE = generate_known_table(days=1100, step_h=24, seed=1)
PEAK_TIME = TABLE.flow_m3s[100:].idxmax()


def resolve(settings, table=TABLE, *, for_fit=True):
    _, resolved = prepare_calibration(floodfan.read_basin(table, area_km2=AREA_KM2), settings, for_fit=for_fit)
    return resolved.structure, resolved.likelihood, resolved.sampler.chains


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("auto", "flood_weighted", 4)),
        ({"sampler": {"chains": 8}}, ("auto", "flood_weighted", 8)),
        ({"structure": "Textbook"}, ("textbook", "effective", 64)),
        ({"structure": "textbook", "likelihood": "flood_weighted"}, ("textbook", "flood_weighted", 4)),
        ({"structure": "extended"}, ("extended", "flood_weighted", 4)),
        ({"vary": ["K", "SM"]}, ("textbook", "effective", 64)),
        ({"vary": ["K", "PC"]}, ("extended", "flood_weighted", 4)),
        ({"vary": ["K"], "fixed": EXTENSION}, ("extended", "effective", 64)),
        ({"sampler": {"method": "am"}}, ("textbook", "effective", 64)),
        ({"likelihood": "floods_gaussian"}, ("textbook", "floods_gaussian", 64)),
        ({"fixed": {"EX": 1.5}, "attributes": {"slope_percent": 9}}, ("textbook", "flood_weighted", 4)),
        ({"fixed": TRUTH}, ("textbook", "flood_weighted", 4)),
    ],
)
def test_fit_resolves_its_procedure(settings, expected):
    assert resolve(settings) == expected


def test_calibrate_defaults_to_the_published_procedure():
    assert resolve({}, for_fit=False) == ("textbook", "effective", 64)


def test_short_record_gets_the_regional_prior_with_the_textbook_model():
    assert resolve({"structure": "textbook"}, TABLE[:400]) == ("textbook", "flood_weighted", 4)


def test_sensitivity_without_flow_is_refused():
    with raises_input_error("calibration.no_flow"):
        resolve({"fixed": TRUTH}, TABLE.drop(columns="flow_m3s"), for_fit=False)


def keep_flow(rows, factor=1):
    return TABLE.assign(flow_m3s=factor * TABLE.flow_m3s[rows])


@pytest.mark.parametrize(
    ("settings", "table", "code"),
    [
        ({"structure": "textbook", "fixed": {"PC": 1.1}}, TABLE, "calibration.not_in_textbook"),
        ({"structure": "extended", "likelihood": "effective"}, TABLE, "calibration.needs_flood_weighted"),
        ({"likelihood": "effective"}, TABLE[:400], "calibration.record_too_short"),
        ({"likelihood": "effective"}, TABLE.drop(columns="flow_m3s"), "calibration.no_flow"),
        ({}, TABLE[:200], "calibration.weather_too_short"),
        ({}, TABLE.rename(columns={"flow_m3s": "xyz"}), "calibration.flow_may_be_unread"),
        (
            {},
            TABLE.drop(columns="flow_m3s").assign(level_m=3 + np.sqrt(TABLE.flow_m3s)),
            "calibration.levels_without_rating",
        ),
        ({}, keep_flow(slice(20, 60)), "calibration.flow_unusable"),
        ({}, keep_flow(slice(500, 620), 35.3), "calibration.runoff_ratio_invalid"),
    ],
)
def test_unsuitable_record_is_refused(settings, table, code):
    with raises_input_error(code):
        resolve(settings, table)


def resolve_marks(*marks, basin=None):
    basin = basin or floodfan.read_basin(TABLE, area_km2=AREA_KM2)
    return resolve_flood_marks(basin, [FloodMark(**{"time": PEAK_TIME} | mark) for mark in marks])


def test_instantaneous_peak_becomes_a_daily_mean_within_five_days():
    marks = resolve_marks({"peak_m3s": 148})
    assert marks.peaks_m3s == pytest.approx([100], rel=0.01)  # Fuller's ratio is 1.48 at 300 km²
    assert TABLE.index[marks.first_rows[0] : marks.end_rows[0]].get_loc(PEAK_TIME) == 2
    assert marks.end_rows - marks.first_rows == [5]


def test_level_passes_through_the_rating(write_basin_config):
    path = write_basin_config("rating = [{ level_m = [10.0, 11.0, 14.0], flow_m3s = [0, 20, 320] }]", river=TABLE)
    marks = resolve_marks({"level_m": 12}, basin=floodfan.read_basin(path))
    assert marks.peaks_m3s == pytest.approx(resolve_marks({"peak_m3s": 120}).peaks_m3s)


@pytest.mark.parametrize(
    ("marks", "code"),
    [
        ([{"peak_m3s": 100, "time": "1950-01-01"}], "calibration.mark_without_rain"),
        ([{"peak_m3s": 100, "time": "2050-01-01"}], "calibration.mark_without_rain"),
        ([{"peak_m3s": 100}, {"peak_m3s": 90}], "calibration.marks_overlap"),
        ([{"level_m": 12}], "calibration.mark_without_rating"),
        ([{"peak_m3s": 100_000}], "calibration.mark_unexplained"),
    ],
)
def test_invalid_mark_is_refused(marks, code):
    with raises_input_error(code):
        resolve_marks(*marks)
