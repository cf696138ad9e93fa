from dataclasses import replace

import pytest
from assertions import raises_input_error

import floodfan


def reverse_flow(table):
    return table.assign(flow_m3s=table.flow_m3s.to_numpy()[::-1])


# Each case has the delivery as a function of the last 60 stored days, the lines of its basin.toml, and the error code.
FOREIGN_DELIVERIES = {
    "other name": (lambda table: table, 'name = "Another"', "operations.other_station"),
    "other name on later days": (lambda table: table.shift(freq="60D"), 'name = "Another"', "operations.other_station"),
    "other name in a Basin": (
        lambda table: floodfan.read_basin(table, area_km2=300, name="Another"),
        None,
        "operations.other_station",
    ),
    "first code with other flows": (
        lambda table: table[-2:].assign(flow_m3s=99.0),
        "station_code = 12345",
        "operations.other_station",
    ),
    "unnamed with lower flows": (
        lambda table: table.assign(flow_m3s=table.flow_m3s / 3),
        None,
        "operations.other_station_values",
    ),
    "unnamed with other shape": (reverse_flow, None, "operations.other_station_values"),
    "own name with other shape": (reverse_flow, 'name = "合成 synthetic"', "operations.other_station_values"),
    "unnamed with five other days": (
        lambda table: table[-5:].assign(rain_mm=7.0, flow_m3s=4 * table.flow_m3s[-5:]),
        None,
        "operations.other_station_values",
    ),
    "shifted times": (lambda table: table.shift(freq="1D"), None, "operations.delivery_refused"),
}


@pytest.mark.parametrize(("transform", "settings", "code"), FOREIGN_DELIVERIES.values(), ids=FOREIGN_DELIVERIES)
def test_other_station_is_refused_before_any_write(recent, archive, deliver, write_config, transform, settings, code):
    source = transform(recent[-60:])
    original_bytes = archive.path.read_bytes()
    with raises_input_error(code):
        deliver(write_config(source, settings) if settings else source)
    assert archive.path.read_bytes() == original_bytes


def test_other_station_code_is_refused_until_it_is_an_alias(recent, archive, deliver, write_config):
    deliver(write_config(recent[-2:], 'station_code = "070111300"'))
    deliver(write_config(recent[-2:], "station_code = 70111300"))
    renumbered_config = write_config(recent[-2:], 'station_code = "70111400"')
    with raises_input_error("operations.other_station", station="70111400"):
        deliver(renumbered_config)
    archive.add_alias("70111400")
    assert deliver(renumbered_config).issued == recent.index[-1]


def test_alias_overrides_station_code_of_scheme(stored_scheme_directory, recent, archive_path, write_config):
    scheme = floodfan.load(stored_scheme_directory.parents[1] / "format_3" / "scheme")
    scheme.forecast(recent, archive=archive_path)
    renumbered_config = write_config(recent[-2:], 'station_code = "00202"')
    with raises_input_error("operations.other_station", station="00202"):
        scheme.forecast(renumbered_config, archive=archive_path)
    floodfan.Archive(archive_path).add_alias("00202")
    assert scheme.forecast(renumbered_config, archive=archive_path).issued == recent.index[-1]


def test_scheme_of_other_basin_is_refused(stored_scheme, archive):
    larger_basin = replace(stored_scheme.record, area_km2=2 * stored_scheme.record.area_km2)
    other_scheme = replace(stored_scheme, forecaster=replace(stored_scheme.forecaster, record=larger_basin))
    with raises_input_error("operations.other_basin"):
        other_scheme.forecast(larger_basin, archive=archive.path)


def test_flows_from_revised_rating_are_accepted(stored_scheme, recent, archive, deliver, assert_same_members):
    revised = recent.assign(flow_m3s=1.2 * recent.flow_m3s)
    assert_same_members(deliver(revised[["flow_m3s"]]), stored_scheme.forecast(revised))


def test_plain_table_uses_latest_rating(recent, deliver, write_config):
    levels = recent.drop(columns="flow_m3s").assign(level_m=10.5)
    assert deliver(levels).history.flow_m3s[-9] == pytest.approx(10, rel=0.6)
    deliver(write_config(levels[-1:], "rating = [{ level_m = [10.0, 10.5, 14.0], flow_m3s = [0, 33, 300] }]"))
    assert deliver(levels[["rain_mm"]][-1:] + 1).history.flow_m3s[-9] == pytest.approx(33)


def test_correction_before_first_delivery_backfills_record(stored_scheme, river, archive, deliver, assert_same_members):
    assert_same_members(deliver(river[["flow_m3s"]][700:701]), stored_scheme.forecast(river))


def test_observations_after_until_are_not_stored(stored_scheme, recent, archive_path, deliver, assert_same_members):
    last_day = recent.index[-4]
    forecast = deliver(recent, until=f"{last_day:%Y-%m-%d}")
    assert_same_members(forecast, stored_scheme.forecast(recent, until=f"{last_day:%Y-%m-%d}"))
    assert forecast.issued == last_day
    assert floodfan.Archive(archive_path).list_observations().start.max() == last_day
