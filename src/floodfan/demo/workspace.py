"""The demo workspace: a replay of a flood in a synthetic river system and two synthetic basins.

Its schemes and observations are package data, which `floodfan.demo.workspace_data` generates. No forecast is shipped:
the scheduler computes them.
"""

import shutil
import tarfile
from datetime import datetime, timedelta
from pathlib import Path

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.audit import SYSTEM_ACTOR
from floodfan.workspace.observations import deliver_observations
from floodfan.workspace.replay import request_backfill, start_replay
from floodfan.workspace.settings import SETTINGS_NAME
from floodfan.workspace.sources import add_basin, find_source_config
from floodfan.workspace.station_settings import update_station_settings
from floodfan.workspace.stations import StationSettings, list_stations
from floodfan.workspace.store import Workspace
from floodfan.workspace.versions import read_basin_scheme

ARCHIVE_PATH = Path(__file__).with_name("workspace.tar.xz")
SYSTEM_NAME = "Synthetic river"
STEP = timedelta(hours=3)
START_TIME = datetime(2003, 5, 30, 6)
END_TIME = datetime(2003, 6, 4)
SILENT_STATION = "Meadow"
SILENT_SINCE = START_TIME - 3 * STEP

_BASIN_NAMES = SYSTEM_NAME, "Creek", SILENT_STATION
_EARLIER_FORECAST_COUNT = 8
_COORDINATES = {
    "Dam": (117.92, 29.95),
    "Tributary": (118.34, 29.98),
    "Town": (118.2, 29.7),
    "Creek": (117.8, 29.62),
    "Meadow": (118.56, 29.74),
}


def create_demo_workspace(directory: Path) -> Workspace:
    """Create the demo in the missing or empty `directory`. It compiles no kernel, and leaves every cycle due."""
    if directory.is_file() or any(directory.glob("*")):
        raise InputError(Message("workspace.directory_in_use", directory=directory))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / SETTINGS_NAME).write_text("is_demo = true\n", "utf-8")
    workspace = Workspace(directory, create=True)
    start_replay(workspace, START_TIME, END_TIME)
    data_directory = workspace.directory / "demo"
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(data_directory, filter="data")
    for name in _BASIN_NAMES:
        scheme = read_basin_scheme(data_directory / "schemes" / name)
        basin = add_basin(workspace, SYSTEM_ACTOR, name, scheme, data_directory / "sources" / f"{name}.toml")
        last_time = SILENT_SINCE if name == SILENT_STATION else START_TIME
        issue_times = [last_time - STEP * (1 + index) for index in range(_EARLIER_FORECAST_COUNT)]
        request_backfill(workspace, basin.id, issue_times)
    shutil.rmtree(data_directory / "schemes")
    for station in list_stations(workspace):
        longitude, latitude = _COORDINATES[station.name]
        settings = StationSettings(longitude=longitude, latitude=latitude)
        update_station_settings(workspace, SYSTEM_ACTOR, station.id, settings)
        if config := find_source_config(workspace, station.id):
            deliver_observations(workspace, station.id, config)
    return workspace
