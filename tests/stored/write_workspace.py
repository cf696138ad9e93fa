"""Write the database of a small, synthetic workspace, with one of each thing that a forecaster stores.

    PYTHONPATH=tests python tests/stored/write_workspace.py workspace_1

Run it once for each new format. Its schemes and archives are left out, since those formats have their own samples.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import bulletin_fixtures
from console_fixtures import get_station_id, run_due_cycles

from floodfan.demo.workspace import START_TIME, STEP, create_demo_workspace
from floodfan.workspace import alerts, handovers, what_ifs
from floodfan.workspace.scenarios import Scenario

with TemporaryDirectory() as directory:
    workspace = create_demo_workspace(Path(directory))
    bulletin_fixtures.correct_observation(workspace, "Creek", START_TIME - 2 * STEP, 132.91, "level_m")
    scenario = Scenario(rain=[{"total_mm": 80, "duration_h": 12}], wetness_percent=95)
    what_if = what_ifs.run_what_if(workspace, "forecaster_1", get_station_id(workspace, "Creek"), scenario)
    what_ifs.adopt_what_if(workspace, "forecaster_1", what_if.id, "radar")
    run_due_cycles(workspace)
    alerts.update_alerts(workspace)
    bulletin_fixtures.issue_bulletin(workspace, "Town", "Dam", peak=45.6)
    handovers.create_handover(workspace, bulletin_fixtures.AUTHOR, "合成 synthetic")
    path = Path(__file__).parent / sys.argv[1] / "workspace.db"
    path.parent.mkdir()
    workspace.connection.execute("VACUUM INTO ?", [str(path)])
    workspace.close()
