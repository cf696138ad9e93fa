import io
import tarfile

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from console_fixtures import get_station_id, run_due_cycles

from floodfan.demo import workspace as demo
from floodfan.demo import workspace_data
from floodfan.workspace import alerts, forecasts, polling, replay, sources, stations, versions


@pytest.fixture(scope="module")
def demo_workspace(tmp_path_factory):
    return demo.create_demo_workspace(tmp_path_factory.mktemp("demo"))


def test_shipped_sources_match_generator():
    with tarfile.open(demo.ARCHIVE_PATH) as archive:
        for name, expected_text in workspace_data.generate_source_files().items():
            text = archive.extractfile(f"sources/{name}").read().decode()
            if name.endswith(".csv"):  # another processor may round a value the other way
                table, expected = (pd.read_csv(io.StringIO(value), index_col=0) for value in (text, expected_text))
                pd.testing.assert_frame_equal(table, expected, rtol=1e-3, atol=0.011)
            else:
                assert text == expected_text


def test_shipped_schemes_match_generated_record(demo_workspace):
    tables = workspace_data.generate_tables()
    records = {}
    for basin in stations.list_basins(demo_workspace):
        schemes = versions.get_station_schemes(versions.load_published_scheme(demo_workspace, basin), basin.name)
        records |= {name: scheme.record for name, scheme in schemes.items()}
        assert {scheme.forecaster.error_model.member_count for scheme in schemes.values()} == {256}
    assert set(records) == set(tables)
    for name, record in records.items():
        assert record.times[-1] < demo.SILENT_SINCE
        for column in "rain_mm", "pool_level_m" if record.has_pool else "flow_m3s":
            expected = tables[name][column].reindex(record.times)
            np.testing.assert_allclose(getattr(record, column), expected, rtol=1e-3, atol=0.011)


def test_replay_of_flood(demo_workspace):
    def update_states():
        for station in stations.list_stations(workspace):
            polling.poll_source(workspace, station, polling.SettleTracker(0))
        run_due_cycles(workspace)
        return {state.name: (state.condition, state.color) for state in alerts.update_alerts(workspace)}

    workspace = demo_workspace
    assert update_states() == {
        "Dam": ("ok", "yellow"),
        "Town": ("ok", "blue"),
        "Tributary": ("ok", "blue"),
        "Meadow": ("stale", "doubt"),
        "Creek": ("doubtful", "doubt"),
    }
    creek_id = get_station_id(workspace, "Creek")
    assert [suspect.is_rejected for suspect in forecasts.find_forecast(workspace, creek_id).suspects] == [True]
    alerts.acknowledge_alerts(workspace, "test", alerts.list_open_alerts(workspace, 0).last_id)

    replay.advance_replay(workspace, "test", demo.START_TIME)
    update_states()
    (alert,) = alerts.list_open_alerts(workspace, 10).alerts
    assert (alert.station_name, alert.kind, alert.color) == ("Town", "color_raised", "yellow")

    first_time = demo.START_TIME - demo.STEP
    replay.run_backfill(workspace, sources.get_basin_by_name(workspace, "Creek").id, first_time)
    issue_times = [earlier.times[0] for earlier in forecasts.list_earlier_forecasts(workspace, creek_id, first_time)]
    assert issue_times == [first_time, demo.START_TIME, demo.START_TIME + demo.STEP]
    assert replay.claim_backfill_request(workspace)[1] == first_time


def test_existing_workspace_is_not_made_a_demo(demo_workspace):
    with raises_input_error("workspace.directory_in_use"):
        demo.create_demo_workspace(demo_workspace.directory)
