"""The summaries, pages and files of a synthetic river system."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error

import floodfan
from floodfan.domain.basin import SYSTEM_INFLOW
from floodfan.domain.river_system import Topology
from floodfan.forecasting.request import UpstreamDoubt
from floodfan.reports.document.scheme import build_scheme_document
from floodfan.reports.river_system import summaries
from floodfan.reports.river_system.bulletin import build_system_bulletin
from floodfan.reports.river_system.charts import build_fan_charts, compute_geometry
from floodfan.reports.river_system.diagram import lay_out_river
from floodfan.reports.river_system.pages import (
    render_system_bulletin,
    render_system_check_page,
    render_system_scheme_page,
)
from floodfan.reports.summaries.bulletin import build_bulletin
from floodfan.utils.messages import Message, using_language


def change_stations(forecast, **changed):
    return floodfan.SystemForecast(forecast.topology, {**forecast.stations, **changed})


def change_request(forecast, **fields):
    return replace(forecast, request=replace(forecast.request, **fields))


def set_stages(forecast, **probabilities):
    columns = {"level_m": np.nan, "flow_m3s": 1e4, "chance": probabilities, "passed_now": False, "by_level": False}
    return replace(forecast, stages=pd.DataFrame(columns, list(probabilities)))


@pytest.mark.parametrize("window", [1, 3, 50])
@pytest.mark.parametrize("seed", range(4))
def test_diagram_lines_lead_to_the_station_below(window, seed):
    rng = np.random.default_rng(seed)
    parents = {index: rng.integers(max(index - window, 0), index) if seed else 0 for index in range(1, 50)}
    links = [(str(index), [str(child) for child in parents if parents[child] == index]) for index in range(50)]
    topology = Topology.from_links("random", links)
    rows = lay_out_river(topology)
    assert sorted(row.station for row in rows) == sorted(topology.stations)
    assert max(row.lane for row in rows) <= math.log2(50)
    for index, row in enumerate(rows[:-1]):
        lane = row.leaving.end_lane
        later_rows = iter(rows[index + 1 :])
        reached = next(later for later in later_rows if lane not in [reach.lane for reach in later.passing])
        assert (reached.station, reached.lane) == (topology.downstream[row.station], lane)


def test_most_severe_station_is_first_and_gives_the_color(system_forecast):
    spring = set_stages(system_forecast["Spring"], warning=1.0, guaranteed=0.9, record=0.6)
    bulletin = build_system_bulletin(change_stations(system_forecast, Spring=spring))
    assert bulletin.stations[0].name == "Spring"
    assert bulletin.alert.color == "red"


def test_all_clear_requires_one_at_every_station(system_forecast):
    bulletin = build_system_bulletin(system_forecast)
    clear = [replace(station, alert=station.alert._replace(color="plain")) for station in bulletin.stations]
    doubted = replace(clear[-1], alert=clear[-1].alert._replace(color="doubt"))
    assert replace(bulletin, stations=clear).alert.color == "plain"
    assert replace(bulletin, stations=[*clear[:-1], doubted]).alert.color == "doubt"


def test_stale_data_are_one_warning_that_leads_the_verdict(system_forecast):
    stale = {name: change_request(forecast, stale_h=30.0) for name, forecast in system_forecast.stations.items()}
    forecast = change_stations(system_forecast, **stale)
    bulletin = build_system_bulletin(forecast)
    assert forecast.status == "stale"
    assert [warning.code for warning in bulletin.status.warnings].count("stale_data") == 1
    assert forecast.verdict.headline.startswith(str(bulletin.stale_warning))
    assert "plain" not in [station.alert.color for station in bulletin.stations]


def test_silent_gauge_is_marked_and_reported_once(system_forecast):
    doubts = (UpstreamDoubt("Spring", 12.0, 1e4, False),)
    below = {name: change_request(system_forecast[name], upstream_doubts=doubts) for name in ("Dam", "Town")}
    forecast = change_stations(system_forecast, **below)
    bulletin = build_system_bulletin(forecast)
    [warning] = [shared for shared in bulletin.cautions if shared.caution.code == "upstream_silent"]
    assert forecast.status == "doubtful"
    assert set(warning.stations) == {"Dam", "Town"}
    assert [name for name, label in bulletin.diagram.labels.items() if label.is_outflow_uncertain] == ["Spring"]
    assert render_system_bulletin(bulletin).count(str(warning.caution.message)) == 1
    assert forecast.verdict.caution_messages[0] == warning.message


def test_standing_cautions_are_only_counted_in_the_verdict(system_forecast):
    bulletin = build_system_bulletin(system_forecast)
    standing = [shared.message for shared in bulletin.cautions if shared.caution.is_standing]
    assert standing
    assert set(standing).isdisjoint(system_forecast.verdict.caution_messages)
    assert "system_reports.standing_cautions" in list_codes(system_forecast.verdict.detail_messages)


def test_saved_forecast_agrees_with_the_members(system_forecast, tmp_path):
    system_forecast.save(tmp_path)
    table = pd.read_csv(tmp_path / "stations.csv", index_col="station", encoding="utf-8-sig")
    document = json.loads((tmp_path / "system_forecast.json").read_bytes())
    town_peaks_m3s = system_forecast["Town"].members.max()
    assert table.peak_m3s_q50["Town"] == pytest.approx(town_peaks_m3s.median())
    assert table.chance_warning["Town"] == pytest.approx((town_peaks_m3s > 300).mean())
    assert table.peak_pool_level_m_q50.dropna().index.tolist() == ["Dam"]
    assert document["status"] == system_forecast.status
    assert document["color"] == table.color.iloc[0]
    assert list(pd.read_excel(tmp_path / "tables.xlsx", None, engine="calamine")) == ["stations", "forecast", "status"]
    assert (tmp_path / "stations" / "Dam" / "routing.csv").is_file()


@pytest.mark.parametrize("language", ["en", "zh"])
def test_bulletin_of_one_station_escapes_its_name(system_forecast, language):
    name = "<script>A & B"
    forecast = floodfan.SystemForecast(Topology(name, {name: ()}), {name: system_forecast["Spring"]})
    with using_language(language):
        page = render_system_bulletin(build_system_bulletin(forecast))
    assert "<script" not in page
    assert "&lt;script&gt;A &amp; B" in page
    assert "system_reports." not in page


def test_chart_draws_the_median_on_the_scale_of_its_ticks(system_forecast):
    town = system_forecast["Town"]
    geometry = compute_geometry(next(build_fan_charts(town)))
    tick_y, tick_texts = zip(*geometry.y_ticks, strict=True)
    slope, intercept = np.polyfit(tick_y, [float(text.replace(",", "")) for text in tick_texts], 1)
    drawn_m3s = [slope * float(point.split()[1]) + intercept for point in geometry.median.split("L")[1:]]
    np.testing.assert_allclose(drawn_m3s, town.members.median(axis=1), atol=0.1 * abs(slope))


def test_loss_is_stated_and_an_estimated_reach_is_a_caution(system_scheme):
    fitted = system_scheme.fitted_reaches["Spring"]
    changed = fitted._replace(reach=fitted.reach._replace(loss_fraction=0.12), source="estimated")
    system = replace(system_scheme, fitted_reaches={**system_scheme.fitted_reaches, "Spring": changed})
    page = render_system_scheme_page(system)
    assert Message("system_reports.reach_estimated", station="Spring", below="Dam") in system.verdict.caution_messages
    assert str(Message("system_reports.reach_loss", fraction=0.12)) in page
    assert 'href="./stations/Town/report.html"' in page


def test_check_names_the_refused_station_and_sums_the_areas(system_path):
    checked = floodfan.check(system_path)
    refused = replace(checked.stations["Spring"], refusal_message=Message("calibration.no_rain", basin="Spring"))
    checked = replace(checked, stations={**checked.stations, "Spring": refused})
    balance = summaries.build_balance_table(checked).set_index("station")
    assert checked.verdict.headline.code == "system_reports.check_refused"
    assert balance.index[~balance.can_be_fitted].tolist() == ["Spring"]
    assert balance.total_area_km2.to_dict() == {"Spring": 400, "Dam": 900, "呈村": 700, "Town": 1800}
    assert balance.upstream_fraction["Town"] == pytest.approx(1600 / 1800, abs=0.08)
    assert SYSTEM_INFLOW not in render_system_check_page(checked, checked.verdict)


def test_station_below_others_has_no_critical_rainfall_or_raw_inflow_name(system_scheme, system_forecast):
    town = system_scheme["Town"]
    document = repr(build_scheme_document(town))
    assert "system_reports.no_critical_rainfall" in document
    assert SYSTEM_INFLOW not in document + repr(town.verdict)
    assert build_bulletin(system_forecast["Town"]).critical_rainfall is None
    with raises_input_error("critical_rainfall.below_other_stations"):
        floodfan.critical_rainfall(town)


def test_fan_continues_the_inflow_with_the_upstream_members(system_forecast):
    town = system_forecast["Town"]
    expected_m3s = np.median(town.rain_assumption.coupling.inflow_m3s[0], axis=1)
    futures = [line.get_ydata()[1:] for line in floodfan.plot(town).axes[1].lines]
    assert any(len(values) == len(expected_m3s) and np.allclose(values, expected_m3s) for values in futures)


def test_plots_show_the_name_of_the_system(system_scheme, system_forecast):
    assert floodfan.plot(system_forecast).get_suptitle() == "Synthetic river"
    assert floodfan.plot(system_scheme).axes[0].get_title("left") == "Synthetic river"
    with raises_input_error("system_reports.no_scores"):
        floodfan.plot(system_scheme, "scores")
