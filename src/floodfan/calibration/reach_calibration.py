"""The routing of the reaches above one station, calibrated on the flows at both of their ends.

The local runoff is not known yet, so it is represented by a non-negative sum of responses to the local rain, whose
weights are solved for within each evaluation. The error is that of the flow's changes, which carry the timing.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from floodfan.calibration.regional_prior import estimate_response_h
from floodfan.domain.basin import Basin
from floodfan.domain.river_system import MAX_TRAVEL_TIME_H, FittedReach, ReachConfig
from floodfan.hydrology.reach import Reach, ReachLayer
from floodfan.simulation.forcing_ensemble import compute_ewma
from floodfan.utils.deferred import optimize

_SEGMENT_COUNT = 2
_MIN_PAIRED_DAYS = 10
_MIN_PAIRED_STEP_COUNT = 30
_MIN_LAYERED_STEP_COUNT = 700
_CHANGE_SPAN_H = 6  # a shorter one is mostly the gauges' noise
_ERROR_MEMORY_H = 150
_MAX_RESPONSE_RATIO = 6  # of a reach's travel time to the response time of the local area, or to a day
_INITIAL_TIME_COUNT = 12
_INITIAL_LAG_FRACTIONS = 0.1, 0.5, 0.85
_FLOOD_LAYER_QUANTILE = 0.95
_MAX_LAYERED_ERROR_RATIO = 0.96  # to the squared error of one layer
_LOCAL_TIME_FACTORS = 0.125, 0.25, 0.5, 1, 2, 6, 24  # on the response time of the local area
_LOSS_FRACTIONS = tuple(percent / 100 for percent in range(31))
_MIN_LOCAL_RUNOFF_RATIO = 0.5  # to Schreiber's estimate, below which water is taken to be lost


def calibrate_reaches(
    basin: Basin, flows_m3s: Mapping[str, np.ndarray], configs: Mapping[str, ReachConfig]
) -> dict[str, FittedReach]:
    """Return the reach from each station above `basin`. `flows_m3s` has their (step,) flows, NaN where unknown."""
    configs = {station: configs.get(station, ReachConfig()) for station in flows_m3s}
    response_h = estimate_response_h(basin.area_km2)
    estimated_layer = _build_layer(0, min(response_h / 2, MAX_TRAVEL_TIME_H), 0.5)
    reaches = {
        station: Reach((config.layer or estimated_layer,), config.loss_fraction or 0.0)
        for station, config in configs.items()
    }
    free_stations = [station for station, config in configs.items() if config.layer is None]
    objective = _RoutingError(basin, flows_m3s)
    is_calibrated = objective.step_count >= max(basin.count_steps(days=_MIN_PAIRED_DAYS), _MIN_PAIRED_STEP_COUNT)
    if is_calibrated:
        max_time_h = min(_MAX_RESPONSE_RATIO * max(response_h, 24), MAX_TRAVEL_TIME_H)
        unstated = [station for station, config in configs.items() if config.loss_fraction is None]

        def apply_loss(loss_fraction: float) -> dict[str, Reach]:
            return reaches | {station: reaches[station]._replace(loss_fraction=loss_fraction) for station in unstated}

        balance_loss = objective.estimate_loss(reaches)
        reaches = _search_layers(objective, apply_loss(balance_loss), free_stations, max_time_h)
        if balance_loss:
            reaches = min(map(apply_loss, _LOSS_FRACTIONS), key=objective.compute_error)
    return {
        station: FittedReach(
            reach, "given" if station not in free_stations else "calibrated" if is_calibrated else "estimated"
        )
        for station, reach in reaches.items()
    }


def fill_flow_gaps(flow_m3s: np.ndarray) -> np.ndarray:
    """Return `flow_m3s` interpolated over every gap, or 0 if it has no value."""
    return pd.Series(flow_m3s).interpolate(limit_direction="both").fillna(0).to_numpy()


class _RoutingError:
    """The squared error of the changes in the flow of `basin`, for reaches from the stations of `flows_m3s`."""

    def __init__(self, basin: Basin, flows_m3s: Mapping[str, np.ndarray]) -> None:
        self.step_h = basin.step_h
        self.flows_m3s = {station: fill_flow_gaps(flow_m3s) for station, flow_m3s in flows_m3s.items()}
        self._basin = basin
        self._span_steps = max(round(_CHANGE_SPAN_H / basin.step_h), 1)
        self._is_paired = ~np.isnan(basin.flow_m3s + sum(flows_m3s.values())) & ~basin.gap_affected_mask
        self._rows = self._span_steps + np.flatnonzero(
            self._is_paired[self._span_steps :] & self._is_paired[: -self._span_steps]
        )
        self.step_count = len(self._rows)
        self._observed = self._compute_changes(basin.flow_m3s)
        self._orthonormal, self._triangular = np.linalg.qr(self._compute_changes(_build_local_responses(basin)))
        self._routed: dict[str, tuple[Reach, np.ndarray]] = {}

    def compute_error(self, reaches: Mapping[str, Reach]) -> float:
        local = self._observed - sum(self._route_changes(*item) for item in reaches.items())
        projection = self._orthonormal.T @ local
        return float(local @ local - projection @ projection + optimize.nnls(self._triangular, projection)[1] ** 2)

    def estimate_loss(self, reaches: Mapping[str, Reach]) -> float:
        """Return the loss that closes the water balance, or 0 if that leaves the local area a plausible runoff."""
        basin = self._basin
        rows = self._is_paired
        rain_mm = basin.filled_rain_mm[rows].mean()
        expected_m3s = basin.m3s_per_mm * rain_mm * np.exp(-basin.filled_pet_mm[rows].mean() / max(rain_mm, 1e-9))
        arriving_m3s = sum((1 - reaches[name].loss_fraction) * self.flows_m3s[name][rows].mean() for name in reaches)
        local_m3s = (basin.flow_m3s - basin.filled_upstream_m3s.sum(1))[rows].mean() - arriving_m3s
        if local_m3s >= _MIN_LOCAL_RUNOFF_RATIO * expected_m3s or not arriving_m3s:
            return 0.0
        return float(min((expected_m3s - local_m3s) / arriving_m3s, _LOSS_FRACTIONS[-1]))

    def _route_changes(self, station: str, reach: Reach) -> np.ndarray:
        if station not in self._routed or self._routed[station][0] != reach:
            routed_m3s = reach.route_series(self.flows_m3s[station], self.step_h)
            self._routed[station] = reach, self._compute_changes(routed_m3s)
        return self._routed[station][1]

    def _compute_changes(self, values: np.ndarray) -> np.ndarray:
        persistence = np.exp(-self._span_steps * self.step_h / _ERROR_MEMORY_H)
        return values[self._rows] - persistence * values[self._rows - self._span_steps]


def _search_layers(
    objective: _RoutingError, reaches: dict[str, Reach], free_stations: list[str], max_time_h: float
) -> dict[str, Reach]:
    """Improve one reach at a time, the largest first: on a grid, then locally, then with a layer for floods."""
    stations = sorted(free_stations, key=lambda station: -objective.flows_m3s[station].std())
    times_h = [0, *np.geomspace(min(objective.step_h, 4), max_time_h, _INITIAL_TIME_COUNT)]
    grid = [(_build_layer(0, time_h, fraction),) for time_h in times_h for fraction in _INITIAL_LAG_FRACTIONS]
    for station in stations * min(len(stations), 2):
        candidates = (reaches | {station: reaches[station]._replace(layers=layers)} for layers in grid)
        reaches = _refine_reach(objective, min([reaches, *candidates], key=objective.compute_error), station)
    for station in stations if objective.step_count >= _MIN_LAYERED_STEP_COUNT else ():
        [layer] = reaches[station].layers
        above_m3s = float(np.quantile(objective.flows_m3s[station], _FLOOD_LAYER_QUANTILE))
        layered_reach = reaches[station]._replace(layers=(layer, layer._replace(above_m3s=above_m3s)))
        layered = _refine_reach(objective, reaches | {station: layered_reach}, station)
        if objective.compute_error(layered) < _MAX_LAYERED_ERROR_RATIO * objective.compute_error(reaches):
            reaches = layered
    return reaches


def _refine_reach(objective: _RoutingError, reaches: dict[str, Reach], station: str) -> dict[str, Reach]:
    """Optimise the lag and the storage of each layer of the reach from `station`."""
    reach = reaches[station]

    def build_reaches(times_h: np.ndarray) -> dict[str, Reach]:
        times_h = abs(times_h).reshape(-1, 2)
        totals_h = np.maximum(times_h.sum(1), 1e-9)
        layers = (
            _build_layer(layer.above_m3s, min(total_h, MAX_TRAVEL_TIME_H), lag_h / total_h)
            for layer, total_h, lag_h in zip(reach.layers, totals_h, times_h[:, 0], strict=True)
        )
        return reaches | {station: reach._replace(layers=tuple(layers))}

    initial_h = np.ravel([(layer.lag_h, layer.travel_time_h - layer.lag_h) for layer in reach.layers])
    scale_h = reach.layers[0].travel_time_h + objective.step_h / 4
    simplex = initial_h + np.vstack([np.zeros(len(initial_h)), scale_h / 4 * np.eye(len(initial_h))])
    result = optimize.minimize(
        lambda times_h: objective.compute_error(build_reaches(times_h)),
        initial_h,
        method="Nelder-Mead",
        options={"initial_simplex": simplex, "xatol": scale_h / 100, "fatol": np.inf},
    )
    return build_reaches(result.x)


def _build_layer(above_m3s: float, travel_time_h: float, lag_fraction: float) -> ReachLayer:
    """XE is 0, since the lag already gives the translation for which a higher one would serve."""
    lag_h = float(lag_fraction * travel_time_h)
    return ReachLayer(
        above_m3s, round(lag_h, 3), round((float(travel_time_h) - lag_h) / _SEGMENT_COUNT, 3), 0.0, _SEGMENT_COUNT
    )


def _build_local_responses(basin: Basin) -> np.ndarray:
    """Return (step, response) hydrographs of the rain, on any soil and on a wet one, and of the basin's own inflows."""
    rain_mm = basin.filled_rain_mm
    earlier_m3s = pd.Series(fill_flow_gaps(basin.flow_m3s)).shift(basin.count_steps(days=2)).bfill().fillna(0)
    sources = [rain_mm, rain_mm * np.sqrt(earlier_m3s.to_numpy()), *basin.filled_upstream_m3s.T]
    responses = []
    for source in sources:
        responses += [source, np.r_[0, source[:-1]]]
        for factor in _LOCAL_TIME_FACTORS:
            time_constant_steps = factor * estimate_response_h(basin.area_km2) / basin.step_h
            responses.append(compute_ewma(compute_ewma(source, time_constant_steps), time_constant_steps))
    return np.column_stack(responses)
