"""The row of one flood in a table of grades: its errors, their ratings, and the likely cause of a failure."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from floodfan.domain.floods import Flood
from floodfan.forecasting.flood_levels import find_flood_levels
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.snow import Snowpack, includes_snow
from floodfan.simulation.driver import Driver
from floodfan.verification.failure_causes import Counterfactuals, FloodContext, diagnose_flood
from floodfan.verification.grades import Tolerances, compute_flood_errors, compute_rain_to_peak_h

_RAIN_FACTORS = np.r_[0, 2 ** (np.arange(-6, 7) / 3)]  # 0, then 1/4 to 4
_UNCHANGED_INDEX = int(np.flatnonzero(_RAIN_FACTORS == 1)[0])
_WETNESS_STEPS = np.linspace(-1, 1, 17)  # from empty soil, through the model's own state, to full soil
# Typical values, which show where snow matters in a basin whose model has none.
TYPICAL_SNOW_VALUES = {"TT": 1.0, "TM": 0.0, "TB": 1.0, "DDF": 3.0, "SUN": 0.0, "SCF": 1.0, "TLAG": 0.0, "COVER": 10.0}
_WHOLE_FLOOD_COLUMNS = "depth_error_mm", "volume_error", "depth_rating", "nse"
_MIN_DIVISOR = 1e-9


class FloodGrader:
    """Grades hydrographs of the `floods` of the record of `driver`.

    `parameter_set` has one member, whose counterfactual runs explain a failure. `max_fitted_m3s` is the highest flow
    that the parameters were fitted on, or NaN.
    """

    def __init__(
        self,
        driver: Driver,
        floods: Sequence[Flood],
        parameter_set: ParameterSets,
        tolerances: Tolerances,
        max_fitted_m3s: float,
    ) -> None:
        self._driver = driver
        self._basin = driver.basin
        self._parameter_set = parameter_set
        self._tolerances = tolerances
        self._max_fitted_m3s = max_fitted_m3s
        self._levels = find_flood_levels(self._basin, floods)
        member_values = parameter_set.values.repeat(len(_RAIN_FACTORS) + len(_WETNESS_STEPS), axis=0)
        self._counterfactual_model = driver.build_model(ParameterSets(parameter_set.names, member_values))

        self._states = {}
        self.simulated_m3s: dict[Flood, np.ndarray] = {}
        """Each flood's flow with `parameter_set`, from one continuous run."""
        self._model = driver.build_model(parameter_set)
        model_row = 0
        for flood in floods:
            for _ in driver.run_chunks(self._model, model_row, flood.first_row):
                pass
            self._states[flood] = self._model.state
            self.simulated_m3s[flood] = driver.simulate_flow(self._model, flood.first_row, flood.end_row)[:, 0].copy()
            model_row = flood.end_row

    def score_simulation(self, flood: Flood, simulated_m3s: np.ndarray) -> dict[str, Any]:
        """Return the columns of `flood` for its hydrograph `simulated_m3s`, which used no observed flow."""
        basin = self._basin
        observed_m3s = basin.flow_m3s[flood.rows]
        observed_mask = ~np.isnan(observed_m3s)
        simulated_peak_m3s = simulated_m3s[observed_mask].max()
        row = {
            "start": basin.times[flood.first_row],
            "end": basin.times[flood.end_row - 1],
            "rain_mm": np.nansum(basin.rain_mm[flood.rows]),
            "observed_peak_time": basin.times[self._find_peak_row(flood)],
            "observed_peak_m3s": observed_m3s[observed_mask].max(),
            "simulated_peak_m3s": simulated_peak_m3s,
            **self.compute_simulation_errors(flood, simulated_m3s),
        }
        if levels := self._levels.get(flood):
            row["observed_peak_level_m"] = levels.peak_m
            row["simulated_peak_level_m"] = levels.convert_flow(simulated_peak_m3s)
            row["peak_level_observed"] = levels.is_observed
        row["lead_h"] = float(self._compute_lead_h(flood))
        return row | diagnose_flood(
            row,
            simulated_m3s,
            observed_m3s,
            self._simulate_counterfactuals(flood, simulated_m3s),
            self._build_context(flood),
            step_h=basin.step_h,
            tolerances=self._tolerances,
        )

    def compute_simulation_errors(self, flood: Flood, simulated_m3s: np.ndarray) -> dict[str, Any]:
        """Return the errors and ratings of `score_simulation`, without its counterfactual runs."""
        observed_m3s = self._basin.flow_m3s[flood.rows]
        basis_m3s = observed_m3s[~np.isnan(observed_m3s)][0]
        return self._compute_errors(flood, simulated_m3s, observed_m3s, basis_m3s, self._compute_lead_h(flood))

    def find_basis_row(self, flood: Flood) -> int:
        """Return the row of the flood's updated forecast: the end of its main rain, and before its peak.

        At least two observed flows follow it within the flood.
        """
        basin = self._basin
        observed_m3s = basin.flow_m3s[flood.rows]
        lead_steps = round(compute_rain_to_peak_h(basin.rain_mm[flood.rows], observed_m3s, step_h=1))
        observed_rows = flood.first_row + np.flatnonzero(~np.isnan(observed_m3s))
        return int(min(self._find_peak_row(flood) - max(lead_steps, 1), observed_rows[-2] - 1))

    def score_updated_forecast(
        self, flood: Flood, forecast_m3s: np.ndarray, simulated_m3s: np.ndarray
    ) -> dict[str, Any]:
        """Return the columns updated_*, for `forecast_m3s` from the step after `find_basis_row` to the flood's end.

        Depth and NSE are of the whole flood, with `simulated_m3s` up to the basis. They are then comparable with those
        without updating, and give no credit for steps that were already observed.
        """
        basin = self._basin
        basis_row = self.find_basis_row(flood)
        flood_m3s = basin.flow_m3s[flood.rows]
        past_m3s, remaining_m3s = np.split(flood_m3s, [basis_row + 1 - flood.first_row])
        known_m3s = np.r_[flood_m3s[~np.isnan(flood_m3s)][0], past_m3s[~np.isnan(past_m3s)]]
        lead_h = (self._find_peak_row(flood) - basis_row) * basin.step_h
        errors = self._compute_errors(flood, forecast_m3s, remaining_m3s, known_m3s[-1], lead_h)
        joined_m3s = np.r_[simulated_m3s[: len(past_m3s)], forecast_m3s]
        flood_errors = self._compute_errors(flood, joined_m3s, flood_m3s, known_m3s[-1], lead_h)
        errors |= {name: flood_errors[name] for name in _WHOLE_FLOOD_COLUMNS}
        del errors["observed_depth_mm"]
        return {f"updated_{name}": value for name, value in ({"issued": basin.times[basis_row]} | errors).items()}

    def _compute_lead_h(self, flood: Flood) -> float:
        basin = self._basin
        return compute_rain_to_peak_h(basin.rain_mm[flood.rows], basin.flow_m3s[flood.rows], basin.step_h)

    def _find_peak_row(self, flood: Flood) -> int:
        return flood.first_row + int(np.nanargmax(self._basin.flow_m3s[flood.rows]))

    def _compute_errors(
        self, flood: Flood, forecast_m3s: np.ndarray, observed_m3s: np.ndarray, basis_m3s: float, lead_h: float
    ) -> dict[str, Any]:
        errors = compute_flood_errors(
            forecast_m3s,
            observed_m3s,
            basis_m3s=basis_m3s,
            lead_h=lead_h,
            step_h=self._basin.step_h,
            m3s_per_mm=self._basin.m3s_per_mm,
            tolerances=self._tolerances,
        )
        if levels := self._levels.get(flood):
            errors |= levels.score_peak(forecast_m3s[~np.isnan(observed_m3s)].max(), basis_m3s, self._tolerances)
        return errors

    def _simulate_counterfactuals(self, flood: Flood, simulated_m3s: np.ndarray) -> Counterfactuals:
        """Return `simulated_m3s` plus the response of `parameter_set` to each change of rain and initial wetness."""
        state = self._states[flood]
        self._model.state = state
        moisture = self._model.relative_soil_moisture
        self._model.rescale_soil_moisture(moisture, 1)
        to_full = self._model.state - state
        self._model.rescale_soil_moisture(1, 0)
        from_empty = state - self._model.state
        is_wetter = _WETNESS_STEPS > 0
        wetness_states = state + _WETNESS_STEPS * np.where(is_wetter, to_full, from_empty)
        self._counterfactual_model.state = np.hstack([state.repeat(len(_RAIN_FACTORS), axis=1), wetness_states])

        forcing = self._driver.forcing.take(flood.rows)
        rain_mm = forcing.rain_mm * np.r_[_RAIN_FACTORS, np.ones(len(_WETNESS_STEPS))]
        runs_m3s = self._counterfactual_model.run(forcing._replace(rain_mm=rain_mm))
        flows_m3s = runs_m3s + (simulated_m3s - runs_m3s[:, _UNCHANGED_INDEX])[:, None]
        rain_m3s, wetness_m3s = np.hsplit(flows_m3s, [len(_RAIN_FACTORS)])

        # A wetter basin also has a higher initial flow, which recedes as in the run with no rain.
        initial_error_m3s = np.nan_to_num(self._basin.flow_m3s[flood.first_row] - simulated_m3s[0])
        recession = np.minimum(runs_m3s[:, :1] / max(runs_m3s[0, 0], _MIN_DIVISOR), 1)
        wetness_m3s = wetness_m3s + initial_error_m3s * recession * (_WETNESS_STEPS * initial_error_m3s > 0)
        wetness_changes = _WETNESS_STEPS * np.where(is_wetter, 1 - moisture, moisture)
        return Counterfactuals(_RAIN_FACTORS, rain_m3s.clip(0), wetness_changes, wetness_m3s.clip(0))

    def _build_context(self, flood: Flood) -> FloodContext:
        basin = self._basin
        rising_rows = slice(flood.first_row, self._find_peak_row(flood) + 1)
        peak_m3s = basin.flow_m3s[rising_rows.stop - 1]
        rows = flood.first_row + np.flatnonzero(~np.isnan(basin.flow_m3s[flood.rows]))
        flow_m3s = basin.flow_m3s[rows]
        inflow_m3s = basin.filled_upstream_m3s[rows].sum(axis=1)
        local_m3s = flow_m3s - inflow_m3s
        direct_runoff_mm = np.trapezoid(local_m3s - local_m3s[0], rows) / basin.m3s_per_mm
        inflow_fraction = np.trapezoid(inflow_m3s, rows) / np.trapezoid(flow_m3s, rows)
        rain_mm = basin.filled_rain_mm[flood.rows].sum()

        snow_fraction = np.nan
        if self._rain_plus_melt_mm is not None:
            water_mm = np.stack([basin.filled_rain_mm[rising_rows], self._rain_plus_melt_mm[rising_rows]])
            snow_fraction = np.ptp(water_mm, axis=0).sum() / max(water_mm.max(axis=0).sum(), _MIN_DIVISOR)
        levels = self._levels.get(flood)
        return FloodContext(
            missing_rain_fraction=float(np.isnan(basin.rain_mm[rising_rows]).mean()),
            snow_fraction=snow_fraction,
            inflow_fraction=inflow_fraction if basin.inflows else np.nan,
            # Water in transit makes the local runoff below an inflow too uncertain to contradict the rain.
            direct_runoff_ratio=direct_runoff_mm / rain_mm if rain_mm > 0 and not basin.inflows else np.nan,
            peak_over_fitted=peak_m3s / self._max_fitted_m3s,
            peak_over_rating=peak_m3s / levels.curve.flow_m3s[-1] if levels and basin.config.rating else np.nan,
            rating_residual_m=levels.convert_flow(peak_m3s) - levels.peak_m if levels else np.nan,
        )

    @cached_property
    def _rain_plus_melt_mm(self) -> np.ndarray | None:
        """The outflow of the model's snowpack, or of a typical one. None if the record has no temperature."""
        if not self._basin.has_temperature:
            return None
        has_snow = includes_snow(self._parameter_set)
        parameter_set = self._parameter_set if has_snow else ParameterSets.from_mapping(TYPICAL_SNOW_VALUES)
        forcing = self._driver.forcing
        return Snowpack(parameter_set, step_h=self._basin.step_h).run(forcing.rain_mm, forcing)[:, 0]
