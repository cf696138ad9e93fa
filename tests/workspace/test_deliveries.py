"""Files of observations, which a worker process reads."""

import io

import pytest
import xlsxwriter
from assertions import raises_input_error
from console_fixtures import SINGLE, get_station_id, run_due_cycles

from floodfan import InputError
from floodfan.workspace import deliveries, forecasts, observations


def deliver_content(workspace, name, content):
    return deliveries.deliver_file(workspace, "test", get_station_id(workspace, SINGLE), name, io.BytesIO(content))


def test_workbook_that_expands_beyond_the_memory_limit_is_refused(workspace, monkeypatch):
    """The reader copies the shared string for each cell, so the file is small and its cells take 600 MB."""
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as workbook:
        workbook.add_worksheet().write_column(0, 0, ["x" * 30_000] * 10_000)
    monkeypatch.setattr(deliveries, "_READER_LIMITS", deliveries._READER_LIMITS._replace(max_memory_mb=300))
    with raises_input_error("building.memory_exceeded"):
        deliver_content(workspace, "a.xlsx", content.getvalue())


def test_netcdf_with_the_suffix_of_a_table_is_refused_under_its_own_name(workspace):
    with pytest.raises(InputError) as error:
        deliver_content(workspace, "C:\\报汛\\水情.csv", b"\x89HDF\r\n\x1a\n")
    assert error.value.code == "formats.netcdf_not_confined"
    assert error.value.message.parameters["path"] == "水情.csv"


@pytest.mark.parametrize("is_uploaded", [True, False])
def test_notes_of_the_forecast_name_no_path_of_the_machine(workspace, system_flood_time, is_uploaded):
    station_id = get_station_id(workspace, SINGLE)
    path = workspace.directory / "水情.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["time", "flow_m3s"])
        sheet.write_row(1, 0, [str(system_flood_time), 77])
        workbook.add_worksheet().write(0, 0, "remarks")
    if is_uploaded:
        deliver_content(workspace, path.name, path.read_bytes())
    else:
        observations.deliver_observations(workspace, station_id, path)
    run_due_cycles(workspace)
    assert observations.list_observations(workspace, station_id).series["flow_m3s"][-1] == 77
    notes = " ".join(note.en for note in forecasts.find_forecast(workspace, station_id).notes)
    assert path.name in notes
    assert str(workspace.directory) not in notes
