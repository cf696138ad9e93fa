"""The reading of a synthetic reservoir's record, its checks, and the state of its pool."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error
from pi_texts import format_series, write_series
from synthetic_pools import BASIN_AREA_KM2, generate_pool

import floodfan
from floodfan.io.records import read_recent_basin
from floodfan.io.scenarios import read_scenario_table
from floodfan.preprocessing.pool_records import estimate_pool_state
from floodfan.preprocessing.records import build_recent_basin, extract_observations

POOL = generate_pool(seed=1, days=40, surface_km2=30)
PEAK_ROW = int(POOL.inflow_m3s.argmax())
CURVE = f"curve = {{ level_m = {POOL.curve['level_m']}, storage_m3 = {POOL.curve['storage_m3']} }}"
RESERVOIR = f"[reservoir]\n{CURVE}"


def read_table(table):
    return floodfan.read_basin(table, area_km2=BASIN_AREA_KM2)


def build_daily_table(day_count=120):
    """The storage is that at the end of each day, and the flows are the day's means."""
    inflow_m3s = 20 + 200 * np.exp(-(((np.arange(day_count) % 30 - 20) / 3) ** 2))
    table = pd.DataFrame({"time": pd.date_range("2020-01-01", periods=day_count), "rain_mm": inflow_m3s / 10})
    storage_m3 = 5e8 + 86_400 * (inflow_m3s - 50).cumsum()
    return table.assign(pet_mm=2, inflow_m3s=inflow_m3s, storage_m3=storage_m3, release_m3s=50.0)


@pytest.fixture(scope="module")
def basin():
    return read_table(POOL.table)


@pytest.fixture
def write_config(tmp_path):
    def write_files(table, toml=RESERVOIR):
        table.to_csv(tmp_path / "data.csv", index=False)
        (tmp_path / "basin.toml").write_text(f'area_km2 = {BASIN_AREA_KM2}\nfiles = "data.csv"\n{toml}', "utf-8")
        return tmp_path / "basin.toml"

    return write_files


# Headers


@pytest.mark.parametrize(
    ("storage_header", "unit_m3", "release_header", "unit_m3s"),
    [
        ("蓄水量（万m³）", 1e4, "出库流量", 1),
        ("蓄水量(10⁶m³)", 1e6, "总出库流量(m³/s)", 1),
        ("库容 亿立方米", 1e8, "下泄流量", 1),
        ("W", 1e6, "OTQ", 1),
        ("Storage (acre-ft)", 1233.48183754752, "Total outflow (cfs)", 0.028316846592),
        ("reservoir_storage_million_m3", 1e6, "outflow_m3s", 1),
        ("Storage (TAF)", 1233481.83754752, "Release", 1),
    ],
)
def test_headers_and_units_give_the_same_record(basin, storage_header, unit_m3, release_header, unit_m3s):
    table = POOL.table.copy()
    table[storage_header] = table.pop("storage_m3") / unit_m3
    table[release_header] = table.pop("release_m3s") / unit_m3s
    pd.testing.assert_frame_equal(read_table(table).table(), basin.table(), atol=1e-4)


@pytest.mark.parametrize("header", ["库水位", "RZ", "level_m", "Pool elevation (m)", "坝上水位(m)"])
def test_level_is_converted_by_the_curve_and_is_no_river_stage(basin, write_config, header):
    from_level = floodfan.read_basin(write_config(POOL.level_table.rename(columns={"pool_level_m": header})))
    np.testing.assert_allclose(from_level.storage_m3, POOL.table.storage_m3)
    np.testing.assert_allclose(from_level.flow_m3s, basin.flow_m3s, atol=1e-4)
    assert np.isnan(from_level.level_m).all()


def test_reservoir_file_is_read_relative_to_basin_toml(write_config, tmp_path):
    (tmp_path / "dam.toml").write_text(f'name = "Dam"\n{CURVE}', "utf-8")
    assert floodfan.read_basin(write_config(POOL.level_table, 'reservoir = "dam.toml"')).config.reservoir.name == "Dam"


def test_series_in_separate_files_are_one_record(basin, tmp_path):
    for name, columns in {"rain": ["rain_mm", "pet_mm"], "pool": ["storage_m3"], "gates": ["release_m3s"]}.items():
        POOL.table[["time", *columns]].to_csv(tmp_path / f"{name}.csv", index=False)
    np.testing.assert_allclose(read_table(tmp_path).flow_m3s, basin.flow_m3s)


def test_storage_with_thousands_separators_is_read(basin, write_config):
    table = POOL.table.assign(storage_m3=POOL.table.storage_m3.map("{:,.0f}".format))
    np.testing.assert_array_equal(floodfan.read_basin(write_config(table, "")).storage_m3, basin.storage_m3)


def test_pi_xml_gives_the_pool_and_a_rain_scenario_with_the_same_mappings(basin, tmp_path):
    ids = {"P": "rain_mm", "E": "pet_mm", "V.obs": "storage_m3", "Q.out": "release_m3s"}
    table = POOL.table[:48]
    units = "mm", "mm", "m3", "m3/s"
    path = write_series(
        tmp_path / "pool.xml",
        *(format_series("A", key, table[name], unit) for (key, name), unit in zip(ids.items(), units, strict=True)),
    )
    mappings = "\n".join(f'"{key}" = "{name}"' for key, name in ids.items())
    (tmp_path / "basin.toml").write_text(f'area_km2 = 3000\nfiles = "pool.xml"\n[columns]\n{mappings}', "utf-8")
    pool = floodfan.read_basin(tmp_path / "basin.toml")
    np.testing.assert_allclose(pool.flow_m3s, basin.flow_m3s[:48])
    assert read_scenario_table(path, pool.config).other_series == []


def test_mapped_columns_make_a_reservoir_record(basin, write_config):
    table = POOL.table.rename(columns={"storage_m3": "V1", "release_m3s": "GB_out"})
    path = write_config(table, '[columns]\nV1 = "storage_m3"\nGB_out = "release_m3s"')
    np.testing.assert_allclose(floodfan.read_basin(path).flow_m3s, basin.flow_m3s)


def test_release_beside_a_river_flow_stays_an_upstream_inflow():
    table = POOL.table.rename(columns={"storage_m3": "Dam storage (m3)", "release_m3s": "Release"})
    river = read_table(table.assign(Discharge=POOL.inflow_m3s, **{"Reservoir storage (m3)": 1e8}))
    assert not river.has_pool
    np.testing.assert_array_equal(river.upstream_m3s[:, 0], POOL.table.release_m3s)


def test_storage_without_a_unit_is_not_guessed():
    with raises_input_error("pool.storage_unit_missing", header="蓄水量"):
        read_table(POOL.table.rename(columns={"storage_m3": "蓄水量"}))


def test_level_without_a_curve_is_refused():
    with raises_input_error("pool.curve_required"):
        read_table(POOL.level_table)


# Time


def test_dated_storage_is_that_at_the_end_of_the_day():
    table = build_daily_table()
    np.testing.assert_allclose(read_table(table.drop(columns="inflow_m3s")).flow_m3s[1:], table.inflow_m3s[1:], atol=2)


@pytest.mark.parametrize(
    ("hour", "toml"), [(0, 'day_starts_h = 8\nstamps = { pool_level = "start" }'), (8, 'daily_stamp = "start"')]
)
def test_morning_reading_ends_the_day_before(write_config, hour, toml):
    table = build_daily_table()
    morning = table.assign(time=table.time + pd.Timedelta(hours=hour), storage_m3=table.storage_m3.shift())
    daily = floodfan.read_basin(write_config(morning.drop(columns="inflow_m3s"), toml))
    np.testing.assert_allclose(daily.storage_m3[-100:-1], table.storage_m3[-100:-1])
    np.testing.assert_allclose(daily.flow_m3s[-100:-1], table.inflow_m3s[-100:-1], atol=2)


@pytest.mark.parametrize("has_inflow", [True, False])
@pytest.mark.parametrize("is_morning", [True, False])
def test_undeclared_morning_readings_are_detected(has_inflow, is_morning):
    table = build_daily_table().assign(release_m3s=np.resize([0.0, 0, 100, 100, 50], 120))
    table["storage_m3"] = (5e8 + 86_400 * (table.inflow_m3s - table.release_m3s).cumsum()).shift(int(is_morning))
    with raises_input_error("pool.dated_readings_refused") if is_morning else nullcontext():
        read_table(table if has_inflow else table.drop(columns="inflow_m3s"))


def test_dated_readings_need_a_stamp_if_the_day_starts_in_the_morning(write_config):
    table = build_daily_table().rename(columns={"storage_m3": "蓄水量(m³)"})
    with raises_input_error("pool.dated_readings_ambiguous"):
        floodfan.read_basin(write_config(table, "day_starts_h = 8"))
    basin = floodfan.read_basin(write_config(table, 'day_starts_h = 8\nstamps = { pool_level = "end" }'))
    np.testing.assert_allclose(basin.storage_m3[-100:], table["蓄水量(m³)"][-100:])


def test_hourly_readings_give_daily_means(write_config):
    daily = floodfan.read_basin(write_config(POOL.table, 'step = "1d"'))
    expected_m3s = pd.Series(POOL.inflow_m3s, POOL.table.time).rolling(2).mean().shift(-1).resample("D").mean()
    np.testing.assert_allclose(daily.flow_m3s[1:], expected_m3s[daily.times[1:]], atol=10)


@pytest.mark.parametrize("toml", ["", 'step = "1d"\nday_starts_h = 8', 'step = "6h"'])
def test_clean_table_and_observations_rebuild_the_record(write_config, toml):
    basin = floodfan.read_basin(write_config(POOL.level_table, f"{toml}\n{RESERVOIR}"))
    rebuilt = build_recent_basin(extract_observations(basin), basin)
    reread = floodfan.read_basin(write_config(basin.table(), f"{toml}\n{RESERVOIR}"))
    for other in (rebuilt, reread):
        pd.testing.assert_frame_equal(other.table(), basin.table())


def test_observations_omit_what_was_derived(write_config):
    basin = floodfan.read_basin(write_config(POOL.level_table))
    assert set(extract_observations(basin).series) == {"rain_mm", "pet_mm", "pool_level_m", "release_m3s"}


def test_short_delivery_continues_the_fitted_record(basin):
    recent = read_recent_basin(POOL.table[PEAK_ROW - 3 : PEAK_ROW + 3], basin.head(PEAK_ROW))
    np.testing.assert_allclose(recent.flow_m3s, basin.flow_m3s[PEAK_ROW - 3 : PEAK_ROW + 3])


# Stated inflow, and checks


def test_stated_inflow_wins_and_back_calculation_fills_its_gaps(basin):
    is_stated = np.arange(len(basin)) < PEAK_ROW
    mixed = read_table(POOL.table.assign(inflow_m3s=np.where(is_stated, POOL.inflow_m3s, np.nan)))
    np.testing.assert_array_equal(mixed.flow_m3s, np.where(is_stated, POOL.inflow_m3s, basin.flow_m3s))


def test_gap_is_not_filled_from_a_balance_that_contradicts_the_stated_inflow():
    table = build_daily_table().assign(release_m3s=1766.0)
    table.loc[100, "inflow_m3s"] = np.nan
    assert np.isnan(read_table(table).flow_m3s[100])


def test_check_reports_the_noise_of_the_level(write_config):
    check = floodfan.check(write_config(POOL.level_table))
    (note,) = (note for note in check.note_messages if note.code == "pool.inflow_from_level")
    assert note.parameters["noise_cm"] == pytest.approx(np.hypot(0.3, 1 / np.sqrt(12)), rel=0.5)


@pytest.mark.parametrize(
    ("factors", "expected_codes"),
    [
        ({}, []),
        ({"storage_m3": 1e-4}, ["pool.unbalanced"]),
        ({"release_m3s": 35.3}, ["pool.unbalanced"]),
        ({"inflow_m3s": np.nan}, []),
        ({"inflow_m3s": np.nan, "storage_m3": 1e-4}, ["pool.storage_constant"]),
        ({"inflow_m3s": np.nan, "release_m3s": 0.03}, ["pool.net_losses"]),
        ({"inflow_m3s": np.nan, "release_m3s": np.nan}, ["pool.release_missing"]),
    ],
)
def test_check_cautions_against_a_wrong_unit(factors, expected_codes):
    table = build_daily_table()
    table = table.assign(**{column: factor * table[column] for column, factor in factors.items()})
    codes = list_codes(floodfan.check(table, area_km2=BASIN_AREA_KM2).verdict.cautions)
    assert [code for code in codes if code.startswith("pool.")] == expected_codes


def test_level_above_the_curve_is_extrapolated_and_reported(write_config):
    toml = "[reservoir]\ncurve = { level_m = [100, 130.2], storage_m3 = [0, 906e6] }"
    check = floodfan.check(write_config(POOL.level_table, toml))
    np.testing.assert_allclose(check.basin.storage_m3, POOL.table.storage_m3)
    assert "pool.levels_outside_curve" in list_codes(check.verdict.cautions)


def test_level_in_another_unit_is_refused(write_config):
    with raises_input_error("pool.datum_mismatch"):
        floodfan.read_basin(
            write_config(POOL.level_table.assign(pool_level_m=lambda table: table.pool_level_m / 0.3048))
        )


def test_storage_of_another_survey_fills_a_missing_level_without_a_jump(basin, write_config):
    table = POOL.level_table.assign(storage_m3=POOL.table.storage_m3 + 2e7)
    table.loc[PEAK_ROW : PEAK_ROW + 5, "pool_level_m"] = np.nan
    np.testing.assert_allclose(floodfan.read_basin(write_config(table)).storage_m3, basin.storage_m3)


# The state of the pool


def test_state_is_the_reading_where_there_is_one(basin):
    state = estimate_pool_state(basin)
    np.testing.assert_array_equal(state.storage_m3, basin.storage_m3)
    assert not state.age_h.any()


@pytest.mark.parametrize("has_release", [True, False])
@pytest.mark.parametrize("factor", [0, 0.9, 1.1, np.nan])
def test_state_ignores_a_wrong_last_reading(factor, has_release):
    table = POOL.table[: PEAK_ROW + 1].copy()
    table.loc[PEAK_ROW, "storage_m3"] *= factor
    basin = read_table(table)
    state = estimate_pool_state(basin if has_release else replace(basin, release_m3s=np.nan * basin.release_m3s))
    tolerance_m = 0.02 if has_release else 0.4
    assert state.storage_m3[-1] == pytest.approx(POOL.storage_m3[PEAK_ROW], abs=tolerance_m * POOL.surface_m2)
    assert state.age_h[-1] == 1


def test_state_is_carried_through_a_flood_by_the_given_inflow():
    rows = slice(PEAK_ROW - 30, PEAK_ROW + 30)
    table = POOL.table.copy()
    table.loc[rows.start : rows.stop - 1, "storage_m3"] = np.nan
    state = estimate_pool_state(read_table(table), POOL.inflow_m3s)
    np.testing.assert_allclose(state.storage_m3[rows], POOL.storage_m3[rows], atol=0.02 * POOL.surface_m2)
    np.testing.assert_array_equal(state.age_h[rows], np.arange(1, 61))


def test_state_is_unknown_before_the_first_reading_and_long_after_the_last():
    table = build_daily_table()
    state = estimate_pool_state(read_table(table.assign(storage_m3=table.storage_m3[10:50])))
    np.testing.assert_array_equal(np.flatnonzero(np.isfinite(state.storage_m3)), np.arange(10, 80))
    np.testing.assert_allclose(state.storage_m3[10:80], table.storage_m3[10:80])
