"""Synthetic basins of every layout, and forecasters for them that need neither a calibration nor an adaptation."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import synthetic
from known_basins import AREA_KM2, SNOW, TRUTH
from scipy.signal import lfilter

from floodfan.assimilation.analysis import GROUP_COUNT
from floodfan.domain.basin import Basin, Scenarios
from floodfan.domain.basin_config import BasinConfig
from floodfan.fitting.fault_injection import inject_faults
from floodfan.fitting.pretrained import load_networks
from floodfan.fitting.training_data import build_training_assimilator
from floodfan.forecasting.forecaster import Forecaster
from floodfan.hydrology.parameters import ParameterSets
from floodfan.postprocessing.error_model import ErrorModel, SpreadFactors
from floodfan.postprocessing.features import IssueFeatures
from floodfan.postprocessing.lead_features import LeadFeatures
from floodfan.postprocessing.spread_calibration import draw_member_variates
from floodfan.simulation.driver import Driver
from floodfan.simulation.members import MemberParameters

AUXILIARY = {
    "rain_factor": 1.0, "evaporation_factor": 0.9, "soil_mm": 200.0, "bypass_fraction": 0.02, "intensity_mm": 3000.0,
    "seepage_per_day": 0.003, "hillslope_h": 4.0, "slow_fraction": 0.25, "slow_h": 900.0, "direct_fraction": 0.3,
    "direct_h": 10.0, "main_mm": 30.0, "CS": 0.3, "L": 6.0,
}  # fmt: skip
_SUBBASINS = [
    {"name": "hills", "area_km2": 200, "reaches": 1, "weights": {"A": 1}},
    {"name": "plain", "area_km2": 100, "weights": {"B": 1}},
]
_CHANNEL_TIME_CONSTANT_H = 10
_FITTED_FRACTION = 0.7
_SEGMENT_PERIOD_DAYS = 50
_SEGMENT_DAYS = 14


class Layout(NamedTuple):
    step_h: float
    day_count: int
    has_snow: bool = False
    is_routed: bool = False  # it has two sub-basins and an upstream inflow
    is_segmented: bool = False  # between its segments, it has only daily rain


LAYOUTS = {
    "daily": Layout(24, 1500),
    "snow": Layout(6, 800, has_snow=True),
    "routed": Layout(3, 500, is_routed=True),
    "segmented": Layout(3, 514, is_routed=True, is_segmented=True),
    "ten_minutes": Layout(1 / 6, 90),
}


class Case(NamedTuple):
    """`forecaster` has the true parameters of `basin`, and its record is the start of `basin`."""

    basin: Basin
    forecaster: Forecaster

    @property
    def rising_row(self):
        """The row of the steepest rise after the forecaster's record, with a window before it and a day after it."""
        first_row = len(self.forecaster.record) + self.forecaster.profile.window_steps
        rises_m3s = np.diff(self.basin.flow_m3s[first_row - 1 : -self.basin.count_steps(days=1) - 12])
        return first_row + int(np.nanargmax(rises_m3s))


def build_true_parameters(layout):
    shared = (SNOW if layout.has_snow else {}) | ({"KE": 4.0, "XE": 0.2} if layout.is_routed else {})
    xinanjiang = TRUTH | {"CS": np.exp(-layout.step_h / _CHANNEL_TIME_CONSTANT_H)}
    return MemberParameters(*(ParameterSets.from_mapping(values | shared) for values in (xinanjiang, AUXILIARY)))


def generate_basin(layout, *, seed=1, noise=0.03):
    """Return a basin whose flow is that of the true parameters, with autocorrelated relative errors of `noise`."""
    rng = np.random.default_rng(seed)
    table = synthetic.generate_weather(days=layout.day_count, step_h=layout.step_h, seed=seed)
    step_count = len(table)
    steps_per_day = round(24 / layout.step_h)
    fields = {"name": "synthetic", "step_h": float(layout.step_h), "area_km2": AREA_KM2}
    if layout.has_snow:
        season_c = 4 - 12 * np.cos(2 * np.pi * (table.index.day_of_year.to_numpy() - 15) / 365)
        table["temp_c"] = season_c + lfilter([1], [1, -0.93], rng.standard_normal(step_count))
    if layout.is_routed:
        ratios = rng.uniform(0.3, 1.3, layout.day_count).repeat(steps_per_day)
        fields |= {
            "config": BasinConfig(subbasins=_SUBBASINS, upstream_reaches=2),
            "subbasin_rain_mm": table[["rain_mm"]].to_numpy() * np.column_stack([ratios, 3 - 2 * ratios]),
            "inflows": ("",),
            "upstream_m3s": rng.choice([2.0, 10, 40], (layout.day_count, 1)).repeat(steps_per_day, axis=0),
        }
    basin = Basin.from_table(table, times=table.index.as_unit("s"), **fields)
    driver = Driver(basin)
    flow_m3s = driver.simulate_flow(driver.build_model(build_true_parameters(layout).xinanjiang))[:, 0]
    correlation = np.exp(-layout.step_h / 24)
    errors = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.standard_normal(step_count))
    basin = replace(basin, flow_m3s=flow_m3s * np.exp(noise * errors))
    if not layout.is_segmented:
        return basin
    gap_mask = np.arange(step_count) // steps_per_day % _SEGMENT_PERIOD_DAYS >= _SEGMENT_DAYS
    spread_rain_mm = basin.rain_mm.reshape(-1, steps_per_day).mean(1).repeat(steps_per_day)
    basin = replace(basin, is_segmented=True, spread_rain_mm=np.where(gap_mask, spread_rain_mm, np.nan))
    return replace_rows(basin, gap_mask, rain_mm=np.nan, flow_m3s=np.nan)


def build_forecaster(record, parameters):
    """Return a forecaster of 32 members, which has the pre-trained networks and no spread calibration."""
    assimilator = build_training_assimilator(record, parameters, seed=1)
    networks = load_networks()
    variates = draw_member_variates(
        len(assimilator.member_parameters.xinanjiang), GROUP_COUNT, np.random.default_rng(1)
    )
    factors = SpreadFactors(np.ones((3, 4)), np.ones((3, 4)))
    error_model = ErrorModel(networks.error_network, factors, variates.noise, variates.groups, min_flow=0.0)
    return Forecaster(**vars(assimilator), fault_classifier=networks.fault_classifier, error_model=error_model)


@cache
def build_case(layout_name):
    layout = LAYOUTS[layout_name]
    basin = generate_basin(layout)
    record = basin.head(round(_FITTED_FRACTION * len(basin)))
    if layout.is_segmented:
        record = record.head(np.flatnonzero(~np.isnan(record.rain_mm))[-1] + 1)
    return Case(basin, build_forecaster(record, build_true_parameters(layout)))


def replace_rows(basin, rows, **values):
    """Return `basin` with new `values` at `rows` of the series that the keywords name."""
    series = {name: getattr(basin, name).copy() for name in values}
    for name, value in values.items():
        series[name][rows] = value
    return replace(basin, **series)


def build_storm(total_mm, step_count, storm_step_count=1):
    """Return one scenario of `step_count` steps, whose first `storm_step_count` steps share `total_mm`."""
    return Scenarios(np.where(np.arange(step_count) < storm_step_count, total_mm / storm_step_count, 0.0)[None])


def issue_members(engine, rows, leads, future="unknown", **options):
    """Return the (issue, lead, member) flow in m³/s, or the (lead, member) flow if `rows` is one integer."""
    batches = engine.issue_forecasts(np.atleast_1d(rows), np.asarray(leads), future, **options)
    flow_m3s = np.concatenate([batch.flow_m3s for batch in batches])
    return flow_m3s if np.ndim(rows) else flow_m3s[0]


def create_latest_engine(forecaster, basin, row, **options):
    """Return the engine of a forecast at `row`, which has no later row of `basin`."""
    return forecaster.create_engine(basin.head(row + 1), first_issue_row=row, **options)


def inject_later_faults(case):
    """Return the basin of `case`, with frequent faults after the forecaster's record."""
    basin, forecaster = case
    faulty = inject_faults(basin, forecaster.profile, 8, np.random.default_rng(1))
    rows = slice(len(forecaster.record), None)
    return replace_rows(basin, rows, rain_mm=faulty.rain_mm[rows], flow_m3s=faulty.flow_m3s[rows])


class ZeroFlowClassifier(NamedTuple):
    """A fault classifier that gives each flow of 0 `probability`, and doubts no other value."""

    probability: float = 0.0

    def predict_probabilities(self, columns):
        return columns["is_dry"][:, None] * np.array([self.probability, 0, 0])


class RawForecastRecorder:
    """An error model of one member, which keeps the arguments of its latest call."""

    member_count = 1
    groups = np.zeros(1, int)

    def predict_members(self, raw, profile, step_h):
        self.arguments = raw, profile, step_h
        return np.zeros((*raw.leads.shape, 1))


def record_error_model_arguments(forecaster, basin, rows, leads, future, **options):
    """Return the arguments of `predict_members` for the issues at `rows`, with every observation accepted."""
    recorder = RawForecastRecorder()
    forecaster = replace(forecaster, fault_classifier=ZeroFlowClassifier(), error_model=recorder)
    issue_members(forecaster.create_engine(basin), rows, leads, future, **options)
    return recorder.arguments


def extract_features(*arguments, **options):
    """Return the error model's features. The arguments are those of `record_error_model_arguments`."""
    return LeadFeatures(IssueFeatures(*record_error_model_arguments(*arguments, **options)))
