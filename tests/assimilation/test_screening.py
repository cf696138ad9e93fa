from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes
from known_basins import replace_values

import floodfan
from floodfan.assimilation.screening import screen_latest_step, screen_observations
from floodfan.domain.suspect_values import Ruling

TIME = pd.Timestamp("2003-06-19")  # the last of `gauged_river`
COLUMNS = ["rain_A_mm", "rain_B_mm", "rain_C_mm", "rain_呈村_mm", "rain_5_mm"]
SPIKE_MM = [888, 1, 2, 0.5, 1.5]
SUBBASINS = """
[[subbasins]]
name = "hills"
area_km2 = 100
weights = { A = 1, B = 1 }
[[subbasins]]
name = "plain"
area_km2 = 200
weights = { C = 1 }
"""


@pytest.fixture
def spiked(gauged_river):
    return replace_values(gauged_river, TIME, COLUMNS, SPIKE_MM)


@pytest.fixture
def screen(gauged_scheme):
    def screen_table(table, *rulings):
        return screen_observations(floodfan.read_basin(table, area_km2=300), gauged_scheme.record, rulings)

    return screen_table


def test_spike_is_named_and_left_out_of_mean(screen, spiked):
    screening = screen(spiked)
    assert screening.gauge_suspects[-1] == ("rain_A_mm", TIME, 888, "too_high", pytest.approx(1, abs=0.01))
    assert screening.basin.rain_mm[-1] == pytest.approx(1.25)
    assert screening.alternative_probability[-1] == 0


def test_gauge_value_is_used_unless_more_likely_wrong_than_right(screen, gauged_river):
    outcomes = set()
    for rain_mm in np.geomspace(15, 150, 8).round():
        screening = screen(replace_values(gauged_river[-9:], TIME, COLUMNS, [rain_mm, *SPIKE_MM[1:]]))
        for suspect in screening.gauge_suspects:
            if suspect[:2] == ("rain_A_mm", TIME):
                is_rejected = suspect.probability > 0.5
                outcomes.add(is_rejected)
                assert screening.basin.rain_mm[-1] == pytest.approx(1.25 if is_rejected else (rain_mm + 5) / 5)
    assert outcomes == {False, True}


def test_mean_is_recomputed_with_configured_weights(screen, spiked, write_basin_config):
    screening = screen(write_basin_config("weights = { A = 5, B = 3, C = 1 }", river=spiked))
    assert screening.basin.rain_mm[-1] == pytest.approx((3 * 1 + 1 * 2) / 4)


def test_subbasin_rain_is_recomputed(screen, spiked, write_basin_config):
    basin = screen(write_basin_config(SUBBASINS, river=spiked)).basin
    assert basin.subbasin_rain_mm[-1] == pytest.approx([1, 2])
    assert basin.rain_mm[-1] == pytest.approx(5 / 3)


def test_independent_areal_rain_is_not_changed(screen, spiked):
    assert screen(spiked.assign(rain_mm=0.7)).basin.rain_mm[-1] == 0.7


def test_users_own_mean_of_gauges_is_recomputed_with_its_weights(spiked):
    weights = [0.5, 0.3, 0.2, 0, 0]
    basin = floodfan.read_basin(spiked.assign(rain_mm=(spiked[COLUMNS] @ weights).round(1)), area_km2=300)
    assert screen_observations(basin, basin.head(800)).basin.rain_mm[-1] == pytest.approx(1.4, abs=0.01)


def test_alternative_reverses_most_doubtful_decision(screen, gauged_river):
    alternative_count = 0
    for rain_mm in np.geomspace(15, 150, 8).round():
        screening = screen(replace_values(gauged_river[-9:], TIME, COLUMNS, [rain_mm, *SPIKE_MM[1:]]))
        if probability := screening.alternative_probability[-1]:
            alternative_count += 1
            fault_probability = screening.gauge_suspects[-1].probability
            assert probability == pytest.approx(min(fault_probability, 1 - fault_probability))
            expected_mm = [1.25, (rain_mm + 5) / 5][:: 1 if fault_probability > 0.5 else -1]
            assert [screening.basin.rain_mm[-1], screening.alternative_rain_mm[-1]] == pytest.approx(expected_mm)
    assert alternative_count >= 3


@pytest.mark.parametrize("gauge_count", [1, 2])
def test_few_gauges_are_not_screened(screen, spiked, gauge_count):
    screening = screen(spiked.drop(columns=COLUMNS[gauge_count:]))
    assert screening.gauge_suspects == ()
    assert screening.basin.rain_mm[-1] == pytest.approx(np.mean(SPIKE_MM[:gauge_count]))


@pytest.mark.parametrize(("series", "value"), [("rain_A_mm", 888), ("rain_mm", 178.6)])
def test_accepted_storm_stays_in_mean(screen, spiked, series, value):
    screening = screen(spiked, Ruling("accept", series, TIME, value))
    assert screening.basin.rain_mm[-1] == pytest.approx(178.6)
    assert screening.is_rain_accepted[-1]
    np.testing.assert_array_equal(screening.is_rain_accepted[:-1], screen(spiked).is_rain_accepted[:-1])
    assert TIME not in [suspect.time for suspect in screening.gauge_suspects]


def test_accepting_another_gauge_does_not_accept_spike(screen, spiked):
    screening = screen(spiked, Ruling("accept", "rain_B_mm", TIME, 1))
    assert screening.basin.rain_mm[-1] == pytest.approx(1.25)
    np.testing.assert_array_equal(screening.is_rain_accepted, screen(spiked).is_rain_accepted)


def test_rejected_gauge_is_left_out_of_mean(screen, spiked):
    assert screen(spiked, Ruling("reject", "rain_C_mm", TIME, 2)).basin.rain_mm[-1] == pytest.approx(1)


def test_rejected_areal_rain_is_missing_in_every_subbasin(screen, spiked, write_basin_config):
    ruling = Ruling("reject", "rain_mm", TIME, (444.5 + 2 * 2) / 3)
    screening = screen(write_basin_config(SUBBASINS, river=spiked), ruling)
    basin = screening.basin
    assert np.isnan([basin.rain_mm[-1], *basin.subbasin_rain_mm[-1], screening.alternative_rain_mm[-1]]).all()


def test_ruling_on_another_value_has_no_effect(screen, spiked):
    assert screen(spiked, Ruling("reject", "flow_m3s", TIME, 52.25)).basin.flow_m3s[-1] == 5.225


@pytest.mark.parametrize(("flow_m3s", "expected_m3s"), [(np.nan, np.nan), (33, 33)])
def test_rejected_level_removes_only_a_rated_flow(screen, spiked, write_basin_config, flow_m3s, expected_m3s):
    river = replace_values(spiked.assign(level_m=np.nan), TIME, ["flow_m3s", "level_m"], [flow_m3s, 11.1])
    path = write_basin_config("rating = [{ level_m = [10.0, 14.0], flow_m3s = [0, 300] }]", river=river)
    basin = screen(path, Ruling("reject", "level_m", TIME, 11.1)).basin
    np.testing.assert_equal([basin.level_m[-1], basin.flow_m3s[-1]], [np.nan, expected_m3s])


def test_input_is_not_modified(gauged_scheme, spiked):
    basin = floodfan.read_basin(spiked, area_km2=300)
    expected = basin.table()
    screen_observations(basin, gauged_scheme.record, [Ruling("reject", "flow_m3s", TIME, 5.225)])
    pd.testing.assert_frame_equal(basin.table(), expected)


def test_latest_step_equals_that_of_whole_record(gauged_scheme):
    record = gauged_scheme.record
    basin = replace(record, gauge_rain_mm=record.gauge_rain_mm * [0, 1, 1, 1, 1])
    expected = screen_observations(basin, record).gauge_suspects
    for suspect in expected[-20:]:
        latest = screen_latest_step(basin.head(basin.times.get_loc(suspect.time) + 1), record, ())
        assert (*suspect[:4], pytest.approx(suspect.probability)) in latest.gauge_suspects


def test_recent_rows_give_same_forecast_as_all_rows(gauged_scheme, gauged_river):
    """The record ends with a spike at one gauge, and an outage at another that continues after it."""
    record = gauged_scheme.record
    row_count = len(record)
    river = gauged_river[: row_count + 3].copy()
    river.loc[river.index[row_count - 8], COLUMNS] = SPIKE_MM
    river.loc[river.index[row_count - 3 : row_count], COLUMNS] = [12, 0, 14, 11, 15]
    river.loc[river.index[row_count], COLUMNS] = [2, 0, 3, 1.5, 2.5]
    gauged = floodfan.read_basin(river[:row_count], area_km2=record.area_km2)
    record = replace(record, rain_mm=gauged.rain_mm, gauge_rain_mm=gauged.gauge_rain_mm)
    scheme = replace(gauged_scheme, forecaster=replace(gauged_scheme.forecaster, record=record).with_checkpoints())

    forecast = scheme.forecast(river[row_count:])
    expected = scheme.forecast(river)
    assert forecast.history.rain_mm[[-11, -3]] == pytest.approx([1.25, 2.25])
    assert forecast.simulated_step_count == expected.simulated_step_count < 10
    np.testing.assert_allclose(forecast.members, expected.members, rtol=1e-6)


def test_forecast_archived_without_screening_is_reported_as_not_reproduced(
    gauged_scheme, gauged_river, tmp_path, monkeypatch
):
    river = replace_values(gauged_river[800:], gauged_river.index[-2], COLUMNS, SPIKE_MM)
    archive = floodfan.Archive(tmp_path / "cycles.db")
    with monkeypatch.context() as patch:
        patch.setattr("floodfan.assimilation.screening._get_gauge_model", lambda _: None)
        forecaster = replace(gauged_scheme.forecaster)  # the copy has its own cache of the screened record
        replace(gauged_scheme, forecaster=forecaster).forecast(river[:-1], archive=archive.path)
    verdict = archive.reproduce(1).verdict
    assert "operations.reproduction_differs" in list_codes(verdict.notes)
    assert "suspects.rejected" in list_codes(verdict.cautions)

    resumed = gauged_scheme.forecast(river[-1:], archive=archive.path)
    np.testing.assert_allclose(resumed.members, gauged_scheme.forecast(river).members, rtol=1e-4)


@pytest.mark.parametrize(
    ("gauge_mm", "expected_accepted"),
    [
        ([70, 90, 50, 60, 80], True),
        ([888] * 5, False),
        ([12, 12, 2, 2, 2], False),
        (SPIKE_MM, True),
        ([9, 0, 0, 0, 0], False),
        ([0] * 5, False),
    ],
)
def test_areal_rain_is_accepted_if_plausible_and_most_remaining_gauges_confirm_it(
    screen, gauged_river, gauge_mm, expected_accepted
):
    assert screen(replace_values(gauged_river, TIME, COLUMNS, gauge_mm)).is_rain_accepted[-1] == expected_accepted
