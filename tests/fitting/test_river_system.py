import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from distributed import LocalCluster, get_worker
from pretrained_forecasters import replace_rows
from scipy.stats import norm

import floodfan
from floodfan.domain.river_system import get_system_inflow
from floodfan.fitting import river_system as fitting
from floodfan.fitting.holdout import HoldoutFit
from floodfan.fitting.river_system import StationFit, draw_correlated_noise, estimate_correlation, fit_system
from floodfan.io.settings import read_settings
from floodfan.operations import system_jobs
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import ignore_progress

FITTED_UNTIL = "2002-02-28"


def build_station_fit(schemes, job, *, with_holdout=False):
    """Return the prepared scheme of the job's station, as if it had been fitted on the job's record."""
    basin, _, _, first_holdout_row, _ = job.record
    scheme = schemes[basin.name]
    forecaster = replace(scheme.forecaster, record=basin, checkpoints=None)
    holdout = HoldoutFit(scheme.posterior, replace(forecaster, record=basin.head(first_holdout_row)))
    no_scores = pd.Series(dtype=float)
    return StationFit(replace(scheme, forecaster=forecaster), holdout if with_holdout else None, no_scores, no_scores)


@pytest.fixture
def fit_prepared(system_scheme):
    """Run `fit_system` with prepared schemes. Return its result, and the stations of each batch of jobs."""

    def run_fit(system, **options):
        batches = []

        def run_jobs(jobs):
            batches.append(list(jobs))
            return [(name, build_station_fit(system_scheme.schemes, job, **options)) for name, job in jobs.items()]

        settings = dict.fromkeys(system.basins, read_settings(None, step_h=3))
        return fit_system(system.until(FITTED_UNTIL), settings, 1, {}, run_jobs, ignore_progress), batches

    return run_fit


def test_gauged_stations_are_independent_jobs(fit_prepared, river_system):
    fitted, batches = fit_prepared(river_system)
    assert batches == [["Spring", "Dam", "呈村", "Town"]]
    inflow_m3s = get_system_inflow(fitted.schemes["Town"].record)
    outflows_m3s = [river_system.basins["Dam"].release_m3s, river_system.basins["呈村"].flow_m3s]
    assert inflow_m3s.sum() == pytest.approx(np.sum(outflows_m3s, axis=0)[: len(inflow_m3s)].sum(), rel=0.01)


def test_station_below_a_long_gap_waits_for_the_scheme_that_fills_it(fit_prepared, river_system, system_scheme):
    gap_rows = slice(1000, 2000)
    basins = river_system.basins | {"呈村": replace_rows(river_system.basins["呈村"], gap_rows, flow_m3s=np.nan)}
    fitted, batches = fit_prepared(replace(river_system, basins=basins))
    assert batches == [["Spring", "Dam", "呈村"], ["Town"]]
    filled_m3s, true_m3s = (
        get_system_inflow(system.schemes["Town"].record)[gap_rows] for system in (fitted, system_scheme)
    )
    assert filled_m3s.mean() == pytest.approx(true_m3s.mean(), rel=0.15)


def test_holdout_scores_the_system_after_every_fit_above_a_station(fit_prepared, river_system, monkeypatch):
    recorded_times = {}

    def build_evaluation(scorer, engine, progress):
        recorder = scorer.hindcasts["unknown"]
        recorded_times[engine.history.name] = recorder.plan.basin.times[recorder.rows[0]]
        return recorder.build_result([100])

    monkeypatch.setattr("floodfan.fitting.holdout.HoldoutScorer.build_evaluation", build_evaluation)
    monkeypatch.setattr("floodfan.fitting.holdout.count_default_horizon_steps", lambda step_h: 2)
    monkeypatch.setattr("floodfan.fitting.holdout._LEADS_H", [6])
    split_rows = {"Spring": 3200, "Dam": 3100, "呈村": 3250, "Town": 3150}
    monkeypatch.setattr(
        "floodfan.fitting.station_records.find_first_holdout_row", lambda basin, *_: split_rows[basin.name]
    )
    fitted, _ = fit_prepared(river_system, with_holdout=True)
    times = river_system.basins["Town"].times
    expected_rows = {"Spring": 3200, "Dam": 3199, "呈村": 3250, "Town": 3249}
    assert recorded_times == {name: times[row] for name, row in expected_rows.items()}
    scores = fitted.schemes["Town"].trial.scores.loc[6, "all"]
    assert scores.crps_m3s < scores.persistence_crps_m3s


def test_refusal_names_its_station(river_system):
    with raises_input_error("calibration.weather_too_short", origin="Spring"):
        floodfan.fit(river_system.until("2001-03-01"))


def test_stations_are_fitted_on_a_cluster(river_system, system_scheme, monkeypatch):
    worker_addresses = []

    def fit_station(job):
        worker_addresses.append(get_worker().address)
        return build_station_fit(system_scheme.schemes, job)

    monkeypatch.setattr(fitting, "fit_station", fit_station)
    fit_station.__module__ = fitting.__name__
    fit_station.__qualname__ = "fit_station"
    monkeypatch.setattr(system_jobs, "fit_station", fit_station)
    options = {"n_workers": 1, "threads_per_worker": 2, "processes": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(protocol="tcp", host="127.0.0.1", **options) as cluster:
        schemes = floodfan.fit(river_system.until(FITTED_UNTIL), scheduler=cluster.scheduler_address)
    assert len(worker_addresses) == 4
    assert schemes.fitted_reaches == system_scheme.fitted_reaches


def test_failed_job_stops_the_others_and_names_its_station(set_thread_count, monkeypatch):
    set_thread_count(2)
    has_started = threading.Event()

    def fit_station(job, progress):
        while job == "endless":
            has_started.set()
            progress(Message("systems.holdout"), 0)
        has_started.wait(10)
        raise InputError(Message("calibration.no_rain", basin=job))

    monkeypatch.setattr(system_jobs, "fit_station", fit_station)
    with raises_input_error("calibration.no_rain", origin="B"):
        list(system_jobs.run_jobs_in_threads({"A": "endless", "B": "failing", "C": "endless"}, ignore_progress))


def test_error_scores_of_a_calibrated_forecaster_are_near_standard_normal(system_scheme):
    scores = fitting.measure_error_scores(system_scheme.schemes["呈村"].forecaster)
    assert len(scores) == pytest.approx(0.3 * 2 * 424, rel=0.05)
    assert abs(scores.mean()) < 0.7
    assert 0.5 < scores.std() < 1.4


def test_correlation_is_recovered_and_an_unknown_one_has_the_prior():
    true_correlation = np.array([[1, 0.7, -0.2], [0.7, 1, 0], [-0.2, 0, 1]])
    draws = pd.DataFrame(
        np.random.default_rng(1).multivariate_normal(np.zeros(3), true_correlation, 4000), columns=list("ABC")
    )
    estimate = estimate_correlation({**dict(draws.items()), "D": pd.Series(dtype=float)})
    np.testing.assert_allclose(estimate.iloc[:3, :3], true_correlation, atol=0.04)
    np.testing.assert_allclose(estimate.D[:3], 0.3, atol=0.01)


@pytest.mark.parametrize(("station_count", "seed"), [(2, 1), (9, 2), (70, 3)])
def test_noise_is_normal_at_each_station_with_the_estimated_correlation(station_count, seed):
    rng = np.random.default_rng(seed)
    common = rng.standard_normal(60)
    scores = {
        str(index): pd.Series(common + rng.standard_normal(60)).sample(40, random_state=rng)
        for index in range(station_count)
    }
    correlation = estimate_correlation(scores)
    noise = np.array(list(draw_correlated_noise(correlation, 256, seed).values()))
    np.testing.assert_allclose(np.sort(noise[-1, 0]), norm.ppf((np.arange(256) + 0.5) / 256), atol=1e-6)
    np.testing.assert_allclose(np.corrcoef(noise.reshape(station_count, -1)), correlation, atol=0.08)
