"""The pages of a river system: its bulletin, and the reports on its schemes and its check."""

from floodfan.calibration.system_check import CheckedSystem
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.reports.figures.forecast import SCENARIO_COLORS
from floodfan.reports.overview import build_scheme_row
from floodfan.reports.pages import render_template
from floodfan.reports.river_system import summaries
from floodfan.reports.river_system.bulletin import SystemBulletin, describe_status
from floodfan.reports.river_system.charts import build_fan_charts, compute_geometry
from floodfan.reports.summaries.forecast import get_outlook
from floodfan.reports.summaries.verdict import Verdict


def render_system_bulletin(bulletin: SystemBulletin) -> str:
    charts = [
        (station, chart, compute_geometry(chart))
        for station in bulletin.stations
        for chart in build_fan_charts(station.forecast)
    ]
    return render_template(
        "system_bulletin.html",
        bulletin.forecast.step_h,
        bulletin=bulletin,
        charts=charts,
        scenario_colors=SCENARIO_COLORS,
        describe_status=describe_status,
        get_outlook=get_outlook,
    )


def render_system_scheme_page(system: FittedSystem) -> str:
    return render_template(
        "system_scheme.html",
        system.step_h,
        system=system,
        verdict=summaries.summarize_system(system),
        diagram=summaries.build_scheme_diagram(system),
        reach_table=summaries.build_reach_table(system),
        score_rows={station: build_scheme_row(scheme) for station, scheme in system.schemes.items()},
        correlation_matrix=summaries.build_correlation_matrix(system),
    )


def render_system_check_page(checked: CheckedSystem, verdict: Verdict) -> str:
    return render_template("system_check.html", 1, verdict=verdict, diagram=summaries.build_check_diagram(checked))
