from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scoringrules
from assertions import list_codes
from forecast_helpers import STEP, get_verdict_parameters
from known_basins import replace_values

import floodfan
from floodfan import demo


@pytest.fixture(scope="module")
def study_scheme(basin):
    """A flood-by-flood fit of CS alone."""
    return floodfan.fit(basin, settings=demo.STUDY)


def test_study_retains_3000_draws_of_cs(study_scheme):
    posterior = study_scheme.posterior
    assert (posterior.names, posterior.method) == (("CS",), "am")
    assert (posterior.burn_in_draws.shape, posterior.draws.shape) == ((5, 400, 1), (5, 600, 1))


def test_study_holds_out_latest_floods(study_scheme):
    floods = study_scheme.trial.floods.table
    assert list(floods.period) == ["calibration"] * 21 + ["test"] * 9
    assert floods.start[21] == study_scheme.record.times[study_scheme.trial.first_row]
    assert list(floods.flood) == [f"{start:%Y%m%d%H}" for start in floods.start]


def test_parameter_interval_matches_continuous_run_of_every_draw(study_scheme):
    study = study_scheme.floods(band_percent=80)
    flood = study.table.iloc[7]
    hydrograph = study.hydrographs[study.hydrographs.flood == flood.flood]
    observed = hydrograph.observed.to_numpy()
    draws = study_scheme.posterior.table()
    draws_m3s = floodfan.simulate(study_scheme.record, draws).loc[hydrograph.time].to_numpy()
    lower, upper = np.percentile(draws_m3s, [10, 90], axis=1, method="hazen")
    np.testing.assert_allclose(hydrograph[["parameter_low", "parameter_high"]].T, [lower, upper])
    assert flood.parameter_coverage == ((lower <= observed) & (observed <= upper)).mean()
    assert flood.parameter_peak_high_m3s == pytest.approx(np.percentile(draws_m3s.max(0), 90, method="hazen"))
    expected_crps = scoringrules.crps_ensemble(observed, draws_m3s, estimator="qd").mean()
    assert flood.parameter_crps_m3s == pytest.approx(expected_crps)

    mean_m3s = floodfan.simulate(study_scheme.record, draws.mean().drop(["chain", "draw"])).loc[hydrograph.time, 0]
    np.testing.assert_allclose(hydrograph.simulated, mean_m3s)
    assert flood.peak_error == pytest.approx(mean_m3s.max() / observed.max() - 1)


def test_only_prediction_interval_reaches_nominal_coverage(study_scheme):
    grades = study_scheme.trial.floods.grades.loc["test"]
    assert grades.parameter_coverage < 0.2
    assert grades.predictive_coverage > 0.8  # of only 9 floods, each with correlated errors
    assert grades.peak_grade == "A"
    reported = get_verdict_parameters(study_scheme)["reports.flood_coverage"]
    assert reported["parameter_coverage"] == grades.parameter_coverage


def test_hydrographs_are_independent_of_observed_flow(scheme, table):
    expected = scheme.floods(table["2004":], floods=5)
    periods = list(zip(expected.table.start, expected.table.end, strict=True))
    study = scheme.floods(table["2004":].eval("flow_m3s = 1.5 * flow_m3s"), floods=periods)
    assert set(expected.table.period) == {"test"}
    assert (study.table.peak_rating == "fail").all()
    pd.testing.assert_frame_equal(
        study.hydrographs.drop(columns="observed"), expected.hydrographs.drop(columns="observed")
    )


def test_updated_grade_is_of_the_forecast_issued_at_the_end_of_the_main_rain(scheme, table):
    flood = scheme.floods(table["2004":], floods=1).table.iloc[0]
    assert flood.updated_issued == flood.observed_peak_time - max(pd.Timedelta(hours=flood.lead_h), STEP)
    horizon = flood.end - flood.updated_issued
    forecast = scheme.forecast(table["2004":], at=flood.updated_issued, rain="observed", horizon=horizon)
    expected_error = forecast.table.q50.max() / flood.observed_peak_m3s - 1
    assert flood.updated_peak_error == pytest.approx(expected_error, abs=1e-3)


def test_failure_beyond_the_fitted_flows_is_attributed_to_extrapolation(scheme, table):
    later = table["2004":].eval("rain_mm = 3 * rain_mm").eval("flow_m3s = 2 * flow_m3s")
    flood = scheme.floods(later, floods=1).table.iloc[0]
    assert flood.peak_over_fitted == pytest.approx(flood.observed_peak_m3s / scheme.record.flow_m3s.max())
    assert flood.cause == "beyond_fitted"


def test_fitted_floods_are_reported_as_in_sample(scheme):
    assert "reports.floods_in_sample" in list_codes(scheme.floods(floods=3).verdict.cautions[:1])


def test_floods_used_to_tune_fixed_values_are_in_sample(scheme, table):
    settings = scheme.settings.model_copy(update={"fixed": {"EX": 1.4}, "fixed_tuned_until": "2005-12-31"})
    tuned = replace(scheme, settings=settings)
    assert "reports.scheme_untested" in list_codes([tuned.verdict.headline])
    assert "reports.holdout_leaked" in get_verdict_parameters(tuned.forecast(table))
    assert set(tuned.floods(table, floods=40).table.period) == {"calibration"}


def test_grade_is_qualified_by_excluded_floods_and_convergence(scheme, table):
    peak_time = table.flow_m3s["2004":].idxmax()
    with_gap = replace_values(table["2004":], slice(peak_time + STEP, peak_time + 5 * STEP), "flow_m3s", np.nan)
    study = scheme.floods(with_gap, floods=3)
    messages = get_verdict_parameters(study)
    assert messages["records.skipped_flood"]["time"] == peak_time
    assert messages["records.skipped_flood"]["peak_m3s"] == table.flow_m3s[peak_time]
    assert "reports.use_official" not in messages
    assert "reports.grades_not_converged" in list_codes([replace(study, converged=False).verdict.headline])


def test_saved_study_scheme_round_trips(study_scheme, tmp_path):
    study_scheme.save(tmp_path)
    loaded = floodfan.load(tmp_path)
    points = [[0.005], [0.3], [0.55]]
    np.testing.assert_array_equal(loaded.posterior.log_density(points), study_scheme.posterior.log_density(points))
    pd.testing.assert_frame_equal(loaded.floods(floods=3).table, study_scheme.floods(floods=3).table)
    assert loaded.settings == study_scheme.settings
    assert loaded.verdict == study_scheme.verdict


@pytest.mark.filterwarnings("ignore:The chains have not converged")
def test_study_converges_on_leaf_river():
    posterior = floodfan.calibrate(floodfan.read_basin(demo.RECORD, area_km2=demo.AREA_KM2), settings=demo.STUDY)
    assert posterior.rhat[0] < 1.1
    assert posterior.draws.std() < 0.05
