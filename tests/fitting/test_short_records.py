"""Fits with no flow, with a little, with donors and with given parameters, on one synthetic daily basin."""

from dataclasses import replace

import numpy as np
import pytest
from assertions import list_codes, raises_input_error
from known_basins import AREA_KM2, TRUTH, generate_known_table

import floodfan
from floodfan.reports.summaries.provenance import describe_provenance, find_provenance_cautions
from floodfan.storage.schemes import pack_scheme, unpack_scheme

FITTED_DAYS = 1100
QUICK = {"sampler": {"chains": 16, "draws": 32}}
TABLE = generate_known_table(days=FITTED_DAYS + 730, step_h=24, seed=7)
WEATHER = TABLE.drop(columns="flow_m3s")


def fit_with_flow(rows, settings=QUICK, **options):
    table = TABLE.assign(flow_m3s=TABLE.flow_m3s[rows])[:FITTED_DAYS]
    return floodfan.fit(floodfan.read_basin(table, area_km2=AREA_KM2), settings=settings, **options)


def score_without_gauge(scheme):
    """Return the mean absolute error of the median over the mean flow, and the 90% interval's coverage and width."""
    data = floodfan.read_basin(WEATHER, area_km2=AREA_KM2)
    table = scheme.hindcast(data, leads="1d", rain="observed", quantiles="5,50,95").table.set_index("valid")
    observed_m3s = TABLE.flow_m3s[table.index]
    return {
        "error": abs(table.q50 - observed_m3s).mean() / observed_m3s.mean(),
        "coverage": observed_m3s.between(table.q05, table.q95).mean(),
        "width": (table.q95 - table.q05).mean(),
    }


@pytest.fixture(scope="module")
def ungauged():
    return fit_with_flow(slice(0))


@pytest.fixture(scope="module")
def one_flood():
    peak_row = 400 + int(TABLE.flow_m3s[400:1000].argmax())
    return fit_with_flow(slice(peak_row - 10, peak_row + 20))


@pytest.fixture(scope="module")
def one_year():
    return fit_with_flow(slice(FITTED_DAYS - 365, FITTED_DAYS))


@pytest.fixture(scope="module")
def scores(ungauged, one_flood, one_year):
    return [score_without_gauge(scheme) for scheme in (ungauged, one_flood, one_year)]


@pytest.mark.parametrize("name", ["error", "width"])
def test_more_flow_improves_the_forecast(scores, name):
    assert scores[0][name] > scores[1][name] > scores[2][name]


def test_intervals_hold_the_flow_with_any_record(scores):
    assert min(score["coverage"] for score in scores) > 0.8


def test_only_a_year_has_a_holdout(ungauged, one_flood, one_year):
    assert [scheme.trial is not None for scheme in (ungauged, one_flood, one_year)] == [False, False, True]


def test_cautions_say_what_the_scheme_rests_on(ungauged, one_flood):
    assert find_provenance_cautions(ungauged)[0].code == "provenance.ungauged"
    assert find_provenance_cautions(one_flood)[0].parameters == {"count": 30}


def test_dry_climate_is_cautioned(ungauged):
    record = replace(ungauged.record, rain_mm=ungauged.record.rain_mm / 4)
    dry = replace(ungauged, forecaster=replace(ungauged.forecaster, record=record))
    cautioned = ["provenance.dry_climate" in list_codes(find_provenance_cautions(scheme)) for scheme in (ungauged, dry)]
    assert cautioned == [False, True]


def test_flow_that_the_fit_cannot_match_is_cautioned(one_flood):
    record = replace(one_flood.record, flow_m3s=one_flood.record.flow_m3s / 5)
    scheme = replace(one_flood, forecaster=replace(one_flood.forecaster, record=record))
    assert "provenance.volume_mismatch" in list_codes(find_provenance_cautions(scheme))


def test_later_gauge_narrows_an_ungauged_forecast(ungauged):
    def compute_width(table):
        hindcast = ungauged.hindcast(table, leads="1d", rain="observed", quantiles="5,95").table
        return (hindcast.q95 - hindcast.q05).mean()

    assert compute_width(TABLE) < 0.6 * compute_width(WEATHER)


def test_peak_time_interval_allows_for_uncertain_routing(ungauged):
    record = replace(ungauged.record, area_km2=30_000)  # its response time is 45 hours
    forecast = ungauged.forecast(WEATHER, at=WEATHER.index[-20], rain="150mm/3d", horizon="10d")
    uncertain = replace(forecast, scheme=replace(ungauged, forecaster=replace(ungauged.forecaster, record=record)))
    own_times, widened_times = (candidate.outlook().peak_time for candidate in (forecast, uncertain))
    assert widened_times.q50 == own_times.q50
    assert widened_times.q05 <= own_times.q05
    assert widened_times.q95 > own_times.q95


def test_flood_marks_move_the_simulated_peak(ungauged):
    simulated_m3s = ungauged.reference_record.flow_m3s
    row = 100 + int(simulated_m3s[100:-5].argmax())

    def compute_peak_m3s(factor):
        mark = {
            "time": str(TABLE.index[row].date()),
            "peak_m3s": factor * 1.48 * simulated_m3s[row],
            "error_percent": 5,
        }
        return fit_with_flow(slice(0), QUICK | {"flood_marks": [mark]}).reference_record.flow_m3s[row]

    assert compute_peak_m3s(0.6) < 0.9 * simulated_m3s[row] < 1.1 * simulated_m3s[row] < compute_peak_m3s(1.6)


def test_similar_donor_improves_the_forecast(scores, stored_scheme, tmp_path):
    record = floodfan.read_basin(generate_known_table(days=1500, step_h=24, seed=8), area_km2=AREA_KM2, name="twin")
    donor = replace(stored_scheme, forecaster=replace(stored_scheme.forecaster, record=record))
    scheme = fit_with_flow(slice(0), donors=[donor, donor])
    assert scheme.provenance.donor_names == ("twin",)
    assert score_without_gauge(scheme)["error"] < 0.95 * scores[0]["error"]
    assert unpack_scheme(pack_scheme(scheme), tmp_path).donors == scheme.donors


def test_own_scheme_is_refused_as_a_donor(one_year):
    with raises_input_error("calibration.donor_is_recipient"):
        fit_with_flow(slice(None), donors=one_year)


def test_measured_inflow_has_no_uncertain_scale():
    table = WEATHER.assign(upstream_m3s=500.0)
    scheme = floodfan.fit(floodfan.read_basin(table[:FITTED_DAYS], area_km2=AREA_KM2), settings=QUICK)
    forecast = scheme.forecast(table, at=table.index[-9], rain="none").table
    assert forecast.q50.min() > 460
    assert forecast.q95.max() < 750


def test_ungauged_donor_is_refused(ungauged):
    with raises_input_error("calibration.donor_too_short"):
        fit_with_flow(slice(0), donors=ungauged)


@pytest.mark.parametrize("name", ["ungauged", "one_year"])
def test_stored_scheme_keeps_its_forecast_and_density(name, request, tmp_path):
    scheme = request.getfixturevalue(name)
    scheme.save(tmp_path / "scheme")
    loaded = floodfan.load(tmp_path / "scheme")
    rows = scheme.posterior.pooled_draws[:3]
    np.testing.assert_array_equal(loaded.posterior.log_density(rows), scheme.posterior.log_density(rows))
    forecasts = (each.forecast(TABLE, at=TABLE.index[-9]).table.q50 for each in (loaded, scheme))
    np.testing.assert_array_equal(*forecasts)


@pytest.mark.usefixtures("stub_optimizer")
def test_given_parameters_are_graded_without_sampling():
    usual_names = {"KC": TRUTH["K"], "WM": 133, "WUM": TRUTH["UM"], "WLM": TRUTH["LM"], "IMP": TRUTH["IM"]}
    fixed = usual_names | {name: value for name, value in TRUTH.items() if name not in ("K", "UM", "LM", "DM", "IM")}
    scheme = fit_with_flow(slice(None), {"fixed": fixed})
    assert scheme.posterior.model_runs == 0
    assert scheme.parameters.value.to_dict() == TRUTH
    assert "provenance.all_given" in list_codes(describe_provenance(scheme))
    hydrographs = scheme.trial.floods.hydrographs.set_index("time").simulated
    assert hydrographs.to_numpy() == pytest.approx(floodfan.simulate(scheme.record, TRUTH).loc[hydrographs.index, 0])
    assert score_without_gauge(scheme)["coverage"] > 0.8
