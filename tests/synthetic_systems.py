"""A synthetic river system whose schemes need no fit: they have typical parameters and the pre-trained networks."""

import numpy as np
import pandas as pd
from pretrained_forecasters import AUXILIARY, build_forecaster

import floodfan
from floodfan.calibration.evaluation_cache import EvaluationCache
from floodfan.calibration.plan import CalibrationPlan, calibrate_record
from floodfan.calibration.system_check import get_observed_outflow
from floodfan.demo.river import SyntheticStation, format_system, generate_river
from floodfan.demo.synthetic import TRUE_PARAMETERS
from floodfan.domain.settings import Settings
from floodfan.fitting.river_system import draw_correlated_noise
from floodfan.fitting.station_records import prepare_station
from floodfan.forecasting.scheme import FittedScheme
from floodfan.hydrology.parameters import ParameterSets
from floodfan.simulation.members import MemberParameters
from floodfan.utils.progress import ignore_progress

STEP_H = 3
FITTED_UNTIL = "2002-02-28"
STATIONS = (
    SyntheticStation("Spring", 400, travel_time_h=6),
    SyntheticStation("Dam", 500, ("Spring",), travel_time_h=12, is_reservoir=True),
    SyntheticStation("呈村", 700, travel_time_h=18),
    SyntheticStation("Town", 200, ("Dam", "呈村")),
)
_SETTINGS = {"Town": "flows_m3s = { warning = 300, guaranteed = 600 }"}
_ERROR_CORRELATION = 0.4


def generate_tables():
    return generate_river(STATIONS, days=540, step_h=STEP_H)


def write_system(directory, tables):
    """Write system.toml and `tables` into `directory`, and return the path of the former."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv")
    (directory / "system.toml").write_text(format_system("Synthetic river", STATIONS, _SETTINGS), "utf-8")
    return directory / "system.toml"


def build_schemes(system):
    """Return the schemes of `system` up to `FITTED_UNTIL`, with 32 members and no holdout."""
    system = system.until(FITTED_UNTIL)
    outflows = {name: get_observed_outflow(basin) for name, basin in system.basins.items()}
    values = TRUE_PARAMETERS | {"CS": 0.86**STEP_H}, AUXILIARY | {"L": 3.0}
    parameters = MemberParameters(*map(ParameterSets.from_mapping, values))
    schemes = {}
    reaches = {}
    for name in system.basins:
        record = prepare_station(system, name, outflows, Settings.model_validate({"fixed": values[0]}))
        plan = CalibrationPlan.prepare(record.basin, record.settings, 1, EvaluationCache())
        forecaster = build_forecaster(record.basin, parameters).with_checkpoints()
        schemes[name] = FittedScheme(
            settings=record.settings,
            calibration=calibrate_record(record.basin, record.floods, plan, ignore_progress),
            sensitivity=pd.DataFrame(index=pd.Index([], name="parameter")),
            forecaster=forecaster,
            trial=None,
            versions={"floodfan": floodfan.__version__},
        )
        reaches |= record.reaches
    identity = np.eye(len(schemes))
    correlation = pd.DataFrame(identity + _ERROR_CORRELATION * (1 - identity), list(schemes), list(schemes))
    return floodfan.SystemScheme(
        topology=system.config.topology,
        schemes=schemes,
        fitted_reaches=reaches,
        error_correlation=correlation,
        noise=draw_correlated_noise(correlation, forecaster.error_model.member_count, seed=1),
    )
