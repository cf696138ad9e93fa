from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from pretrained_forecasters import replace_rows

import floodfan
from floodfan.domain.basin import LaterReadings
from floodfan.domain.river_system import Topology
from floodfan.reports.export import build_forecast_document
from floodfan.reports.summaries.forecast import assess_forecast
from floodfan.reports.summaries.pool import assess_pool
from floodfan.simulation.ensemble import Coupling
from floodfan.storage.schemes import write_scheme

STEP = pd.Timedelta(hours=3)


def edit_station(system, station, times, **values):
    """Return `system` with new `values` at the slice `times` of one station."""
    basin = system.basins[station]
    edited = replace_rows(basin, basin.times.slice_indexer(times.start, times.stop), **values)
    return replace(system, basins=system.basins | {station: edited})


def select_until(system, time, **times_by_station):
    basins = {name: basin.until(times_by_station.get(name, time)) for name, basin in system.basins.items()}
    return replace(system, basins=basins)


def assert_same_members(forecast, expected, rtol=1e-5):
    for station, station_forecast in forecast.stations.items():
        np.testing.assert_allclose(station_forecast.members, expected[station].members, rtol=rtol, atol=1e-3)


def get_codes(forecast):
    return assess_forecast(forecast).codes


def test_one_station_system_equals_its_basin(system_scheme, river_system, system_flood_time):
    topology = Topology.from_links("one", [("呈村", [])])
    alone = replace(
        system_scheme, topology=topology, schemes={"呈村": system_scheme["呈村"]}, fitted_reaches={}, noise={}
    )
    basin = river_system.basins["呈村"]
    expected = system_scheme["呈村"].forecast(basin, at=system_flood_time)
    pd.testing.assert_frame_equal(
        alone.forecast({"呈村": basin}, at=system_flood_time)["呈村"].members, expected.members
    )


def test_station_below_others_cannot_forecast_alone(system_scheme, river_system):
    with raises_input_error("systems.scheme_needs_system", name="Town"):
        system_scheme["Town"].forecast(river_system.basins["Town"])


def test_change_in_transit_is_forecast_downstream(system_scheme, river_system, river_tables):
    release_m3s = river_tables["Dam"].release_m3s["2002-03-10":"2002-03-14"]
    issued = release_m3s.diff().idxmin() + STEP  # the dam has halved its release, and Town has not seen that yet
    town = system_scheme.forecast(river_system, at=issued, rain="observed")["Town"]
    table = town.table[:8]
    assert table.observed.min() < 0.6 * town.history.flow_m3s[-1]
    assert list(table.q50) == pytest.approx(list(table.observed), rel=0.15)


def test_member_has_one_storm_and_related_errors_along_the_river(system_scheme, river_system, system_forecast):
    rain_mm = pd.DataFrame({name: forecast.rain_mm.sum() for name, forecast in system_forecast.stations.items()})
    assert rain_mm.corr("spearman").min(axis=None) > 0.9
    dry = system_scheme.forecast(river_system, at=system_forecast.issued, rain="none")
    assert 0.15 < dry["Spring"].volume_m3.corr(dry["呈村"].volume_m3, "spearman") < 0.7


def test_member_carries_its_own_water_downstream(system_scheme, system_forecast):
    spring = system_forecast["Spring"]
    dam = system_forecast["Dam"]
    reach = system_scheme.fitted_reaches["Spring"].reach
    expected_m3s = np.column_stack(
        [
            reach.route_series(np.r_[spring.history.flow_m3s[-300:], member], 3)[-16:]
            for _, member in spring.members.items()
        ]
    )
    np.testing.assert_allclose(dam.rain_assumption.coupling.inflow_m3s[0], expected_m3s, rtol=1e-6)
    assert spring.volume_m3.corr(dam.volume_m3) > 0.5


def test_low_inflow_lowers_a_member_without_drying_it_up():
    coupling = Coupling(reference_m3s=np.array([[100.0]]), inflow_m3s=np.array([[[150.0, 90, 20, 20]]]))
    flow_m3s = coupling.add_member_inflow(np.array([[[130.0, 130, 130, 60]]]), np.array([1]))
    assert flow_m3s.ravel() == pytest.approx([180, 120, 50, 12])


def test_later_observations_never_reach_a_forecast(system_scheme, river_system, system_forecast):
    known = select_until(river_system, system_forecast.issued)
    assert_same_members(system_scheme.forecast(known, now=system_forecast.issued), system_forecast)


@pytest.mark.parametrize("rain", ["unknown", "observed"])
def test_hindcast_equals_forecast(system_scheme, river_system, system_flood_time, rain):
    silent = edit_station(river_system, "呈村", slice(system_flood_time - 2 * STEP, system_flood_time), flow_m3s=np.nan)
    silent = select_until(silent, system_flood_time + 20 * STEP)
    hindcast = system_scheme.hindcast(silent, leads="6h,48h", start=system_flood_time - 5 * STEP, rain=rain)
    table = hindcast.table.query("issued == @system_flood_time").reset_index(drop=True)
    expected = system_scheme.forecast(silent, at=system_flood_time, rain=rain).table.query("lead_h in (6, 48)")
    pd.testing.assert_frame_equal(table, expected.reset_index(drop=True), rtol=1e-4)
    assert hindcast.scores.index.names == ["station", "lead_h", "subset"]


def test_hindcast_does_not_depend_on_chunks_or_threads(
    system_scheme, river_system, system_flood_time, monkeypatch, set_thread_count
):
    known = select_until(river_system, system_flood_time)
    options = {"leads": "12h", "start": system_flood_time - 6 * STEP}
    expected = system_scheme.hindcast(known, **options).table
    monkeypatch.setattr("floodfan.forecasting.system_hindcast._CHUNK_STEP_COUNT", 12)
    set_thread_count(1)
    pd.testing.assert_frame_equal(system_scheme.hindcast(known, **options).table, expected, rtol=1e-5)


def test_upstream_observations_update_the_station_below(system_scheme, river_system, system_forecast):
    issued = system_forecast.issued
    times = slice(issued - 3 * STEP, issued)
    basin = river_system.basins["呈村"]
    raised_m3s = [1.2, 1.5, 1.8, 2] * basin.flow_m3s[basin.times.slice_indexer(times.start, times.stop)]
    raised_system = edit_station(river_system, "呈村", times, flow_m3s=raised_m3s)
    raised = system_scheme.forecast(raised_system, at=issued, accept=f"呈村:flow@{times.start}..{issued}")
    rises_m3s = raised["Town"].table.q50 - system_forecast["Town"].table.q50
    assert rises_m3s[0] < 0.2 * rises_m3s.max()
    assert rises_m3s.max() == pytest.approx(raised_m3s[-1] / 2, rel=0.5)
    pd.testing.assert_frame_equal(raised["Dam"].members, system_forecast["Dam"].members)


def test_silent_gauge_falls_back_on_its_forecast_and_says_so(system_scheme, river_system, system_forecast):
    issued = system_forecast.issued
    silent = edit_station(river_system, "呈村", slice(issued - 7 * STEP, issued), flow_m3s=np.nan)
    town = system_scheme.forecast(silent, at=issued)["Town"]
    assert [(doubt.station, doubt.silence_h) for doubt in town.request.upstream_doubts if doubt.silence_h] == [
        ("呈村", 24)
    ]
    assert "upstream_silent" in get_codes(town)
    assert "upstream_silent" not in get_codes(system_forecast["Town"])
    assert town.peak_m3s.median() == pytest.approx(town.table.observed.max(), rel=0.3)
    widths_m3s = [(forecast.table.q95 - forecast.table.q05)[2] for forecast in (system_forecast["Town"], town)]
    assert widths_m3s[1] > 1.1 * widths_m3s[0]


def test_station_whose_data_end_early_is_issued_with_the_others(system_scheme, river_system, system_flood_time):
    late = select_until(river_system, system_flood_time, 呈村=system_flood_time - 2 * STEP)
    forecast = system_scheme.forecast(late, now=system_flood_time)
    assert {station.issued for station in forecast.stations.values()} == {system_flood_time}
    assert {"observation_missing", "rain_missing"} <= set(get_codes(forecast["呈村"]))
    assert "upstream_silent" in get_codes(forecast["Town"])
    stale = system_scheme.forecast(late, now=system_flood_time + pd.Timedelta(days=2))
    assert {station.status for station in stale.stations.values()} == {"stale"}


def test_station_that_returns_inside_the_step_has_its_readings_used(system_scheme, river_system, system_flood_time):
    system = select_until(river_system, system_flood_time, Spring=system_flood_time - 2 * STEP)
    step_start = system.basins["Town"].get_step_end(system_flood_time)
    readings = LaterReadings(step_start, step_start + STEP / 3, {"flow_m3s": 900.0}, 40.0, 40.0)
    system = replace(
        system, basins=system.basins | {"Spring": replace(system.basins["Spring"], later_readings=readings)}
    )
    forecast = system_scheme.forecast(system)["Spring"]
    assert (forecast.later_state.flow_m3s, forecast.rain_mm.iloc[0].min()) == (900, 40)


def test_mistyped_flow_upstream_is_no_flood_downstream(system_scheme, river_system, system_forecast):
    time = system_forecast.issued - 2 * STEP
    typo = system_scheme.forecast(
        edit_station(river_system, "呈村", slice(time, time), flow_m3s=30_000), at=system_forecast.issued
    )
    assert typo["Town"].peak_m3s.median() == pytest.approx(system_forecast["Town"].peak_m3s.median(), rel=0.1)


def test_rejected_flow_upstream_is_silence_downstream(system_scheme, river_system, system_flood_time):
    forecast = system_scheme.forecast(river_system, at=system_flood_time, reject=f"呈村:flow@{system_flood_time}")
    assert "upstream_silent" in get_codes(forecast["Town"])


def test_storm_far_beyond_the_record_arrives_whole(system_scheme, river_system, system_flood_time):
    rains = ["none", "呈村:500mm/12h;*:none"]
    forecast = system_scheme.forecast(river_system, at=system_flood_time, rain=rains, horizon="6d")
    added_m3 = {
        name: station.others[0].volume_m3.mean() - station.volume_m3.mean()
        for name, station in forecast.stations.items()
    }
    assert added_m3["呈村"] > 0.6 * 0.5 * 700e6
    assert added_m3["Town"] == pytest.approx(added_m3["呈村"], rel=0.15)
    assert added_m3["Dam"] == 0


def test_ensemble_rain_keeps_each_scenario_in_its_members(system_scheme, river_system, system_flood_time):
    times = pd.date_range(system_flood_time + STEP, periods=16, freq=STEP, name="time")
    ensemble = pd.DataFrame({"member_1": 0.0, "member_2": 0.0, "member_3": 8.0}, times)
    forecast = system_scheme.forecast(river_system, at=system_flood_time, rain=ensemble)
    is_wet = forecast["呈村"].rain_mm.sum() > 0
    assert list(is_wet) == [False, False, True] * 10
    assert forecast["Town"].volume_m3[is_wet].min() > forecast["Town"].volume_m3[~is_wet].max()
    with raises_input_error("systems.ensemble_sizes_differ"):
        system_scheme.forecast(river_system, at=system_flood_time, rain={"Town": ensemble.iloc[:, 1:], "*": ensemble})


def test_longest_rain_sets_the_horizon_of_every_station(system_scheme, river_system, system_flood_time):
    forecast = system_scheme.forecast(river_system, at=system_flood_time, rain="Spring:30mm/3d;*:none")
    assert {len(station.members) for station in forecast.stations.values()} == {32}


def test_pool_starts_at_its_latest_level_and_follows_its_rules(system_forecast, river_tables):
    pool = system_forecast["Dam"].pool
    assert pool.initial_level_m == pytest.approx(river_tables["Dam"].pool_level_m[system_forecast.issued])
    assert [scenario.label for scenario in pool.scenarios] == ["rules", "held"]
    assert system_forecast["Town"].pool is None


def test_stated_release_reaches_the_town_whole(system_scheme, river_system, system_flood_time):
    options = {"at": system_flood_time, "rain": "none", "horizon": "4d"}
    low = system_scheme.forecast(river_system, release=["Dam:100", "Dam:300/12h,100"], **options)
    high = system_scheme.forecast(river_system, release={"dam": "300/12h,100"}, **options)
    added_m3 = high["Town"].volume_m3.mean() - low["Town"].volume_m3.mean()
    released_m3 = (low["Dam"].pool.storage_m3.iloc[-1] - high["Dam"].pool.storage_m3.iloc[-1]).mean()
    assert released_m3 == pytest.approx(200 * 12 * 3600, rel=0.01)
    assert added_m3 == pytest.approx(released_m3, rel=0.02)
    assert (high["Town"].members >= low["Town"].members - 1e-3).all(axis=None)
    assert build_forecast_document(low["Dam"])["what_if"]["release"] == "100"
    assert build_forecast_document(low["Spring"])["what_if"]["release"] is None
    expected_m3s = [forecast["Town"].peak_m3s.median() for forecast in (low, high)]
    assert list(low["Dam"].pool.comparison.peak_downstream_m3s) == pytest.approx(expected_m3s, rel=0.05)


def test_recommended_release_is_planned_for_the_town_and_serves_every_scenario(
    system_scheme, river_system, system_forecast
):
    rains = ["unknown", "none"]
    forecast = system_scheme.forecast(river_system, at=system_forecast.issued, release="recommended", rain=rains)
    pool = forecast["Dam"].pool
    assert pool.downstream.name == "Town"
    assert pool.recommendation.meets_limits
    assert pool.chance_above(124) <= 0.1
    assert pool.recommendation.governing_requirement == "downstream"
    assert pool.outlook().peak_downstream_m3s.q50 == pytest.approx(forecast["Town"].peak_m3s.median(), rel=0.05)
    assert forecast["Dam"].others[0].pool.policy is pool.policy


def test_release_of_a_river_station_is_refused(system_scheme, river_system, system_flood_time):
    with raises_input_error("systems.release_without_reservoir", name="Town"):
        system_scheme.forecast(river_system, at=system_flood_time, release="Town:100")


def test_reservoir_with_no_level_holds_its_release_and_refuses_a_plan(system_scheme, river_system):
    times = slice("2002-04-01", "2002-06-01")
    blind = edit_station(river_system, "Dam", times, storage_m3=np.nan, pool_level_m=np.nan, flow_m3s=np.nan)
    forecast = system_scheme.forecast(blind, at=times.stop)
    assert forecast["Dam"].pool is None
    assert "upstream_doubtful" in get_codes(forecast["Town"])
    with raises_input_error("systems.pool_unknown"):
        system_scheme.forecast(blind, at=times.stop, release="100")
    routing = floodfan.route(forecast["Dam"].history.reservoir, forecast["Dam"], release="100", level_m=118)
    assert "pool_unknown" in get_codes(forecast["Dam"])
    assert "pool_unknown" not in assess_pool(routing, routing.source).codes


def list_warning_codes(forecast):
    return [warning.message.code for warning in assess_forecast(forecast).warnings]


def test_stuck_pool_gauge_puts_the_river_below_in_doubt(system_scheme, river_tables, system_flood_time):
    tables = {name: table[:system_flood_time].copy() for name, table in river_tables.items()}
    clean = system_scheme.forecast(tables, now=system_flood_time)
    assert "system_reports.pool_gauge_stuck" not in list_warning_codes(clean["Dam"])
    tables["Dam"].loc[system_flood_time - 8 * STEP :, "pool_level_m"] = tables["Dam"].pool_level_m.iloc[-9]
    forecast = system_scheme.forecast(tables, now=system_flood_time)
    assert "system_reports.pool_gauge_stuck" in list_warning_codes(forecast["Dam"])
    assert "upstream_doubtful" in get_codes(forecast["Town"])


@pytest.mark.parametrize(
    ("release_m3s", "code"),
    [(3000, "system_reports.release_above_capacity"), (230, "system_reports.rules_not_followed")],
)
def test_implausible_release_puts_the_river_below_in_doubt(
    system_scheme, river_system, system_forecast, system_flood_time, release_m3s, code
):
    assert code not in list_warning_codes(system_forecast["Dam"])
    system = edit_station(river_system, "Dam", slice(system_flood_time, system_flood_time), release_m3s=release_m3s)
    forecast = system_scheme.forecast(system, at=system_flood_time)
    assert code in list_warning_codes(forecast["Dam"])
    assert "upstream_doubtful" in get_codes(forecast["Town"])


def test_silent_tributary_counts_by_its_area_when_a_release_dwarfs_it(system_scheme, river_system, river_tables):
    time = river_tables["呈村"].flow_m3s["2002-03-05":"2002-06-15"].idxmin()
    system = select_until(river_system, time, 呈村=time - 4 * STEP)
    town = system_scheme.forecast(system, at=time, rain="none", release="150")["Town"]
    (doubt,) = (doubt for doubt in town.request.upstream_doubts if doubt.silence_h)
    assert doubt.mean_flow_m3s < 0.1 * town.table["mean"].mean()
    areas_km2 = {name: basin.area_km2 for name, basin in river_system.basins.items()}
    assert doubt.area_fraction == pytest.approx(areas_km2["呈村"] / sum(areas_km2.values()))
    assert "upstream_silent" in get_codes(town)


def test_changed_topology_or_reach_is_refused(system_scheme, system_path, tmp_path):
    text = system_path.read_text("utf-8")
    path = tmp_path / "system.toml"
    path.write_text(text.replace('["Dam", "呈村"]', '["Dam"]'), "utf-8")
    with raises_input_error("systems.topology_changed", station="Town"):
        system_scheme.forecast(path)
    path.write_text(text + '[[reaches]]\nfrom = "Dam"\nto = "Town"\nlag_h = 3', "utf-8")
    with raises_input_error("systems.reach_changed", source="Dam"):
        system_scheme.forecast(path)


def test_saved_schemes_give_the_same_forecast_and_detect_a_replaced_one(
    system_scheme, system_path, system_forecast, stored_scheme, tmp_path, monkeypatch
):
    monkeypatch.setattr("floodfan.reports.pages.render_scheme_page", lambda scheme, system_name: "")
    system_scheme.save(tmp_path)
    assert_same_members(floodfan.load(tmp_path).forecast(system_path, at=system_forecast.issued), system_forecast)
    write_scheme(stored_scheme, tmp_path / "stations/呈村")
    with raises_input_error("systems.scheme_replaced"):
        floodfan.load(tmp_path)


def test_short_table_is_followed_by_the_same_weather_at_every_station(system_scheme, river_system, system_flood_time):
    times = pd.date_range(system_flood_time, periods=3, freq="3h", name="time")[1:]
    table = pd.DataFrame({"m1": 1.0, "m2": 2.0}, times)
    forecast = system_scheme.forecast(river_system, at=system_flood_time, rain=table)
    spring_mm, town_mm = (forecast[station].rain_mm for station in ("Spring", "Town"))
    np.testing.assert_array_equal(town_mm.iloc[0, :4], [1, 2, 1, 2])
    assert spring_mm[2:].sum().corr(town_mm[2:].sum()) > 0.8
