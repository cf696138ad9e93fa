import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error

import floodfan
from floodfan.operations import system_cycles

STEP = pd.Timedelta(hours=3)


@pytest.fixture(scope="module")
def deliver(system_scheme, river_tables):
    def deliver_rows(directory, first, last, tables=river_tables, **options):
        deliveries = {name: table[first:last] for name, table in tables.items()}
        return system_scheme.forecast(deliveries, archive=directory, now=last, **options)

    return deliver_rows


@pytest.fixture(scope="module")
def cycles(deliver, system_flood_time, tmp_path_factory):
    """An archive with the rows since the fit, and then with two more, on which a plan is recommended."""
    directory = tmp_path_factory.mktemp("archive")
    first = deliver(directory, "2002-02-20", system_flood_time - 2 * STEP)
    second = deliver(directory, system_flood_time - STEP, system_flood_time, release=["recommended", "rules", "90"])
    return directory, first, second


@pytest.fixture
def archive_copy(cycles, tmp_path):
    return cycles[0].copy(tmp_path / "archive")


def assert_same_members(forecast, expected):
    for station, station_forecast in forecast.stations.items():
        expected_m3s = expected[station].members
        np.testing.assert_allclose(station_forecast.members, expected_m3s, atol=1e-3 * expected_m3s.max(axis=None))


def count_rows(directory):
    counts = []
    for path in sorted(directory.glob("*.db")):
        with closing(sqlite3.connect(path)) as connection:
            counts += [
                connection.execute(f"SELECT count(*) FROM {name}").fetchone() for name in ("cycles", "revisions")
            ]
    return counts


def test_cycle_from_a_short_delivery_equals_the_forecast_from_the_whole_record(cycles, system_scheme, river_system):
    _, _, second = cycles
    schedule = {"Dam": second["Dam"].pool.schedule}
    assert_same_members(second, system_scheme.forecast(river_system, at=second.issued, release=schedule))
    assert max(station.simulated_step_count for station in second.stations.values()) < 60


def test_pool_of_another_reservoir_is_refused(archive_copy, deliver, river_tables, system_flood_time):
    other_dam = river_tables["Dam"].assign(pool_level_m=235 - river_tables["Dam"].pool_level_m)
    counts = count_rows(archive_copy)
    with pytest.raises(floodfan.InputError, match="pool_level_m"):
        deliver(archive_copy, "2002-02-20", system_flood_time, river_tables | {"Dam": other_dam})
    assert count_rows(archive_copy) == counts


def test_system_and_each_station_are_reproduced(cycles):
    directory, first, second = cycles
    archive = floodfan.Archive(directory)
    assert_same_members(archive.reproduce(1), first)
    dam = archive.select_station("dam").reproduce(2)
    pd.testing.assert_frame_equal(
        dam.pool.comparison.filter(like="_m"), second["Dam"].pool.comparison.filter(like="_m"), rtol=1e-3
    )
    town = archive.select_station("Town").reproduce(2)
    np.testing.assert_allclose(town.members, second["Town"].members, atol=0.5)
    assert town.request.upstream_doubts == second["Town"].request.upstream_doubts


def test_review_has_every_station_and_edits_need_one(cycles):
    archive = floodfan.Archive(cycles[0])
    review = archive.review()
    assert list(zip(review.station, review.number, strict=True))[:4] == [
        ("Spring", 1),
        ("Spring", 2),
        ("Dam", 1),
        ("Dam", 2),
    ]
    assert list(review.query("by_hand").station) == ["Dam"]
    with raises_input_error("systems.archive_station_required"):
        archive.undo(1)


def test_correction_upstream_reaches_the_station_below(archive_copy, deliver, cycles, system_scheme, river_tables):
    issued = cycles[2].issued
    corrected = river_tables | {"呈村": river_tables["呈村"].copy()}
    corrected["呈村"].loc[issued - 14 * STEP : issued - 4 * STEP, "flow_m3s"] *= 0.8
    forecast = deliver(archive_copy, issued - 14 * STEP, issued, corrected)
    assert_same_members(forecast, system_scheme.forecast(corrected, at=issued))
    assert forecast["Town"].history.upstream_m3s[-1] < cycles[2]["Town"].history.upstream_m3s[-1] - 3


def test_station_with_no_new_rows_is_silent(archive_copy, deliver, cycles, river_tables):
    issued = cycles[2].issued
    tables = river_tables | {"Dam": river_tables["Dam"][:issued], "Town": river_tables["Town"][:issued]}
    forecast = deliver(archive_copy, issued - STEP, issued + 2 * STEP, tables)
    assert forecast["Town"].issued == issued + 2 * STEP
    assert_same_members(floodfan.Archive(archive_copy).reproduce(3), forecast)


def test_failure_leaves_every_archive_unchanged(archive_copy, deliver, cycles, monkeypatch):
    counts = count_rows(archive_copy)
    finish_cycle = system_cycles.finish_cycle

    def fail_at_outlet(tables, scheme, *arguments):
        if scheme.record.name == "Town":
            raise MemoryError
        finish_cycle(tables, scheme, *arguments)

    monkeypatch.setattr(system_cycles, "finish_cycle", fail_at_outlet)
    with pytest.raises(MemoryError):
        deliver(archive_copy, cycles[2].issued, cycles[2].issued + STEP)
    assert count_rows(archive_copy) == counts


def test_file_is_refused_as_the_archive_of_a_system(deliver, tmp_path):
    (tmp_path / "one.db").touch()
    with raises_input_error("systems.archive_not_directory"):
        deliver(tmp_path / "one.db", "2002-02-20", "2002-03-01")
