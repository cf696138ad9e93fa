"""The kinds of figure that each type of result has."""

from collections.abc import Callable
from typing import Any

from floodfan.calibration.data_requirements import CheckedRecord
from floodfan.calibration.system_check import CheckedSystem
from floodfan.domain.basin import Basin
from floodfan.forecasting.critical_rainfall_study import CriticalRainfallStudy
from floodfan.forecasting.flood_study import FloodStudy
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.hindcast import HindcastResult
from floodfan.forecasting.pool import PoolForecast
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.stored_forecast import StoredForecast
from floodfan.forecasting.system_forecast import IssuedSystemForecast
from floodfan.forecasting.system_hindcast import SystemHindcastResult
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.inference.posterior import Posterior
from floodfan.level_rules.fitted_rules import FittedRules
from floodfan.level_rules.forecast import RuleForecast
from floodfan.reports.drawing.chart import Chart
from floodfan.reports.figures import critical_rainfall, diagnostics, forecast, hydrographs, pool, stored_forecast
from floodfan.reports.level_rules import figures as rule_figures
from floodfan.reports.river_system import figures as system_figures
from floodfan.reports.river_system.bulletin import build_system_bulletin
from floodfan.reports.river_system.summaries import build_check_diagram, build_scheme_diagram
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message


def _plot_forecast_pool(issued: IssuedForecast) -> Chart:
    if issued.pool is None:
        raise InputError(Message("figures.no_pool"))
    return pool.plot_pool(issued.pool)


_PLOTTERS: dict[type, dict[str, Callable[[Any], Chart]]] = {  # the first kind of each type is its default
    Basin: {"record": hydrographs.plot_record, "totals": hydrographs.plot_double_mass_curves},
    IssuedForecast: {"fan": forecast.plot_flow_fan, "level": forecast.plot_level_fan, "pool": _plot_forecast_pool},
    StoredForecast: {"fan": stored_forecast.plot_stored_flow, "level": stored_forecast.plot_stored_level},
    FittedScheme: {
        "largest_flood": hydrographs.plot_largest_flood,
        "simulation": hydrographs.plot_holdout_simulation,
        "reliability": lambda scheme: diagnostics.plot_reliability(hydrographs.get_trial(scheme).reliability),
        "sensitivity": lambda scheme: diagnostics.plot_sensitivity(scheme.sensitivity, scheme.posterior.names),
    },
    HindcastResult: {
        "scores": lambda hindcast: diagnostics.plot_scores(hindcast.scores.reset_index().assign(rain=hindcast.rain)),
        "pit": lambda hindcast: diagnostics.plot_pit(hindcast.pit.reset_index().assign(rain=hindcast.rain)),
    },
    IssuedSystemForecast: {
        "fan": system_figures.plot_station_fans,
        "river": lambda result: system_figures.plot_diagram(build_system_bulletin(result).diagram),
    },
    FittedSystem: {
        "river": lambda system: system_figures.plot_diagram(build_scheme_diagram(system)),
        "scores": system_figures.plot_holdout_scores,
    },
    CheckedSystem: {"river": lambda checked: system_figures.plot_diagram(build_check_diagram(checked))},
    SystemHindcastResult: {
        "scores": lambda hindcast: system_figures.plot_station_scores(hindcast.scores.reset_index())
    },
    FloodStudy: {"hydrographs": hydrographs.plot_floods},
    CriticalRainfallStudy: {"curves": critical_rainfall.plot_critical_rainfall},
    PoolForecast: {"pool": pool.plot_pool},
    FittedRules: {"validation": rule_figures.plot_validation},
    RuleForecast: {"fan": rule_figures.plot_level_fan},
    Posterior: {
        "marginals": diagnostics.plot_marginals,
        "pairs": diagnostics.plot_pairs,
        "chains": diagnostics.plot_chains,
    },
}


def build_chart(result: Any, kind: str | None = None) -> Chart:
    """Return the chart `kind` of `result`, by default its first, labelled in the caller's language."""
    if isinstance(result, CheckedRecord):
        result = result.basin
    type_name = type(result).__name__
    plotters = next((plotters for result_type, plotters in _PLOTTERS.items() if isinstance(result, result_type)), None)
    if plotters is None:
        raise TypeError(f"Cannot plot a {type_name}. Expected a result, such as a forecast, scheme or check.")
    if kind not in (None, *plotters):
        raise InputError(Message("figures.unknown_kind", type=type_name, kind=kind, kinds=list(plotters)))
    if isinstance(result, FittedScheme) and result.trial is None:
        kind = kind or "simulation"
    if isinstance(result, IssuedForecast) and result.pool:
        kind = kind or "pool"
    if isinstance(result, Posterior) and not result.names:
        raise InputError(Message("figures.nothing_sampled"))
    return plotters[kind or next(iter(plotters))](result)
