import io
from datetime import timedelta

import pandas as pd
import pytest
from console_fixtures import SINGLE, get_station_id, run_due_cycles, set_replay_time

from floodfan import InputError
from floodfan.workspace import alerts, audit, deliveries, forecasts, observations, stations
from floodfan.workspace.observations import EditRequest


@pytest.fixture
def station_id(workspace):
    return get_station_id(workspace, SINGLE)


@pytest.fixture
def edit(workspace, station_id, system_flood_time):
    def edit_latest_value(action, series="flow_m3s", value=None, station_id=station_id):
        request = EditRequest(action=action, series=series, time=system_flood_time, value=value, reason="by telephone")
        return observations.edit_observation(workspace, "forecaster_1", station_id, request)

    return edit_latest_value


def get_latest_value(workspace, station_id, series="flow_m3s"):
    return observations.list_observations(workspace, station_id).series[series][-1]


def get_flow_fan(workspace, station_id):
    run_due_cycles(workspace)
    return forecasts.find_forecast(workspace, station_id).find_fan("flow_m3s")


def post_row(workspace, station_id, time, **values):
    body = deliveries.ObservationRows(rows=[{"time": time.isoformat(), "values": values}])
    return deliveries.deliver_rows(workspace, "feed", station_id, body)


def test_cycle_equals_plain_forecast(workspace, system_forecast):
    fan = get_flow_fan(workspace, get_station_id(workspace, "Town"))
    assert fan.median[1:] == pytest.approx(system_forecast["Town"].table.q50.tolist(), rel=2e-3)


def test_forecast_follows_correction_and_its_restoration(workspace, station_id, edit):
    original = get_flow_fan(workspace, station_id)
    correction = edit("correct", value=1.1 * original.observed[-1])
    assert get_flow_fan(workspace, station_id).median[1] > 1.03 * original.median[1]
    observations.restore_observation(workspace, "forecaster_1", correction.id, "misheard")
    assert get_flow_fan(workspace, station_id).median == pytest.approx(original.median, rel=1e-3)


def test_feed_does_not_revert_correction_until_it_sends_another_value(workspace, station_id, edit, system_flood_time):
    recorded_m3s = get_latest_value(workspace, station_id)
    edit("correct", value=70)
    edit("correct", value=80)
    assert not post_row(workspace, station_id, system_flood_time, flow_m3s=recorded_m3s).is_new
    assert get_latest_value(workspace, station_id) == 80
    post_row(workspace, station_id, system_flood_time, flow_m3s=85)
    table = observations.list_observations(workspace, station_id)
    assert (table.series["flow_m3s"][-1], table.edits) == (85, [])


def test_correction_that_a_feed_replaces_raises_an_alert(workspace, station_id, edit, system_flood_time):
    edit("correct", value=80)
    post_row(workspace, station_id, system_flood_time, flow_m3s=81)
    alerts.update_alerts(workspace)
    open_alerts = alerts.list_open_alerts(workspace, 100).alerts
    assert [alert.station_id for alert in open_alerts if alert.kind == "correction_replaced"] == [station_id]


def test_correction_outlasts_a_revision_of_the_same_fault(workspace, station_id, edit, system_flood_time):
    post_row(workspace, station_id, system_flood_time, flow_m3s=999)
    correction = edit("correct", value=80)
    post_row(workspace, station_id, system_flood_time, flow_m3s=998)
    assert get_latest_value(workspace, station_id) == 80
    observations.restore_observation(workspace, "forecaster_1", correction.id, "it was right")
    assert get_latest_value(workspace, station_id) == 998


def test_feed_does_not_revert_typed_reading_but_a_person_can(workspace, station_id, system_flood_time):
    for flow_m3s, reason, expected_m3s in (99, "", 99), (80, "telephone", 80), (99, "", 80), (99, "misheard", 99):
        table = pd.DataFrame({"time": [system_flood_time], "flow_m3s": [flow_m3s]})
        observations.deliver_observations(workspace, station_id, table, actor="forecaster_1", reason=reason)
        assert get_latest_value(workspace, station_id) == expected_m3s


def test_restoring_second_correction_gives_the_delivered_value(workspace, station_id, edit):
    recorded_m3s = get_latest_value(workspace, station_id)
    edit("correct", value=70)
    observations.restore_observation(workspace, "forecaster_1", edit("correct", value=80).id, "misheard")
    assert get_latest_value(workspace, station_id) == recorded_m3s


def test_rejected_flow_leaves_the_forecast_until_it_is_restored(workspace, station_id, edit):
    rejection = edit("reject")
    assert get_flow_fan(workspace, station_id).observed[-1] is None
    observations.restore_observation(workspace, "forecaster_1", rejection.id, "it was right")
    assert get_flow_fan(workspace, station_id).observed[-1] == get_latest_value(workspace, station_id)


def test_spike_is_suspect_until_it_is_accepted(workspace, station_id, edit, system_flood_time):
    post_row(workspace, station_id, system_flood_time, flow_m3s=10 * get_latest_value(workspace, station_id))
    run_due_cycles(workspace)
    assert [suspect.is_rejected for suspect in forecasts.find_forecast(workspace, station_id).suspects][-1:] == [True]
    edit("accept")
    assert get_flow_fan(workspace, station_id).observed[-1] == get_latest_value(workspace, station_id)


def test_rejected_value_stays_listed_after_it_is_settled(workspace, station_id, river_tables, system_flood_time):
    post_row(workspace, station_id, system_flood_time, flow_m3s=10 * get_latest_value(workspace, station_id))
    later = river_tables["Spring"][system_flood_time:][1:]
    for step_count in 1, 16:
        set_replay_time(workspace, later.index[step_count])
        observations.deliver_observations(workspace, station_id, later[: step_count + 1])
        run_due_cycles(workspace)
    forecast = forecasts.find_forecast(workspace, station_id)
    assert forecast.judged_since > system_flood_time
    assert [suspect.time for suspect in forecast.suspects if suspect.is_rejected] == [system_flood_time]


def test_suspect_flow_from_a_level_is_named_as_that_level(workspace, station_id, system_flood_time):
    time = system_flood_time + timedelta(hours=3)
    set_replay_time(workspace, time)
    post_row(workspace, station_id, time, level_m=19.5, rain_mm=0)
    run_due_cycles(workspace)
    suspect = forecasts.find_forecast(workspace, station_id).suspects[-1]
    assert (suspect.series, suspect.time, suspect.value) == ("level_m", time, 19.5)


def test_back_calculated_inflow_takes_a_correction_but_no_ruling(workspace, edit):
    dam_id = get_station_id(workspace, "Dam")
    with pytest.raises(InputError) as error:
        edit("reject", station_id=dam_id)
    assert error.value.code == "workspace.inflow_back_calculated"
    inflow_m3s = round(1.05 * get_flow_fan(workspace, dam_id).observed[-1])
    edit("correct", value=inflow_m3s, station_id=dam_id)
    assert get_flow_fan(workspace, dam_id).observed[-1] == inflow_m3s


def test_pool_level_is_rejected_and_restored(workspace, edit):
    dam_id = get_station_id(workspace, "Dam")
    recorded_m = get_latest_value(workspace, dam_id, "pool_level_m")
    rejection = edit("reject", "pool_level_m", station_id=dam_id)
    assert get_latest_value(workspace, dam_id, "pool_level_m") is None
    observations.restore_observation(workspace, "forecaster_1", rejection.id, "it was right")
    assert get_latest_value(workspace, dam_id, "pool_level_m") == recorded_m


@pytest.mark.parametrize(("series", "value"), [("flow_m3s", -5), ("flow_m3s", 1e9), ("rain_mm", 9000), ("snow", 1)])
def test_impossible_correction_changes_nothing(workspace, station_id, edit, series, value):
    before = observations.list_observations(workspace, station_id), audit.list_events(workspace)
    with pytest.raises(InputError):
        edit("correct", series, value)
    assert (observations.list_observations(workspace, station_id), audit.list_events(workspace)) == before


def test_edit_is_audited_with_its_reason(workspace, station_id, edit):
    edit("reject", "rain_mm")
    event = audit.list_events(workspace, station_id=station_id)[0]
    assert (event.code, event.actor, event.reason) == ("workspace.audit_reject", "forecaster_1", "by telephone")


def test_misspelled_series_is_refused(workspace, station_id, system_flood_time):
    with pytest.raises(InputError) as error:
        post_row(workspace, station_id, system_flood_time, flow=3)
    assert error.value.code == "workspace.series_unknown"


def test_observation_in_the_future_is_refused(workspace, station_id, system_flood_time):
    with workspace.transaction() as connection:
        connection.execute("UPDATE state SET replay_time = NULL")
    with pytest.raises(InputError):
        post_row(workspace, station_id, system_flood_time.replace(year=2150), flow_m3s=3)
    assert observations.list_observations(workspace, station_id).times[-1] == system_flood_time


def test_file_as_a_bureau_saves_it_is_stored(workspace, station_id, system_flood_time):
    time = system_flood_time + timedelta(hours=3)
    set_replay_time(workspace, time)
    content = f"实时水情\r\n时间;雨量;流量\r\n{time:%Y/%m/%d %H:%M};2.5;91\r\n".encode("gb18030")
    deliveries.deliver_file(workspace, "forecaster_1", station_id, "C:\\报汛\\水情.CSV", io.BytesIO(content))
    assert get_latest_value(workspace, station_id) == 91
    assert stations.get_basin(workspace, stations.get_station(workspace, station_id).basin_id).is_cycle_due


def test_configuration_cannot_be_uploaded_as_observations(workspace, station_id):
    with pytest.raises(InputError) as error:
        deliveries.deliver_file(workspace, "forecaster_1", station_id, "basin.toml", io.BytesIO(b'files = "../x.csv"'))
    assert error.value.code == "workspace.file_not_table"


def test_mistyped_year_is_refused_and_stops_no_cycle(workspace, station_id, system_flood_time):
    with pytest.raises(InputError) as error:
        post_row(workspace, station_id, system_flood_time.to_pydatetime().replace(year=1002), rain_mm=1)
    assert error.value.code == "workspace.delivery_too_early"
    assert forecasts.run_basin_cycle(workspace, stations.get_station(workspace, station_id).basin_id).error is None


@pytest.mark.parametrize("reason", ["", "the feed is down"])
def test_uploaded_table_does_not_revert_correction(workspace, station_id, edit, system_flood_time, reason):
    table = observations.list_observations(workspace, station_id)
    rows = pd.DataFrame({"time": table.times[-3:], "flow_m3s": [97, 98, 999]})
    observations.deliver_observations(workspace, station_id, rows)
    edit("correct", value=80)
    file = io.BytesIO(rows.to_csv(index=False).encode())
    deliveries.deliver_file(workspace, "forecaster_1", station_id, "today.csv", file, reason)
    assert get_latest_value(workspace, station_id) == 80
