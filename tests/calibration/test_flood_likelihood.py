from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from known_basins import AREA_KM2, SNOW, TRUTH, generate_known_table, generate_snowy_table
from scipy import optimize, stats

import floodfan
from floodfan.calibration.data_requirements import select_floods
from floodfan.calibration.flood_likelihood import FloodMarks
from floodfan.calibration.posterior_mode import find_posterior_mode
from floodfan.calibration.regional_calibration import RegionalCalibrator, Regionalization
from floodfan.calibration.structure_selection import Candidate, assign_contiguous_folds, select_candidate
from floodfan.domain.settings import Settings
from floodfan.utils.progress import ignore_progress

MARKS = FloodMarks(np.array([100]), np.array([105]), np.array([30.0]), np.array([0.3]))


def build_calibrator(table, **settings):
    basin = floodfan.read_basin(table, area_km2=AREA_KM2)
    settings = Settings(**settings)
    return RegionalCalibrator(
        basin, select_floods(basin, settings), settings, Regionalization.describe_basin(basin, settings)
    )


@pytest.fixture(scope="module")
def calibrator():
    return build_calibrator(generate_known_table(days=1500, step_h=24, seed=5))


@pytest.fixture(scope="module")
def problem(calibrator):
    likelihood, prior = calibrator.build_problem(Candidate("extended", has_snow=False))
    return replace(likelihood, marks=MARKS, autocorrelation_steps=30.0), prior


def draw_rows(prior, count):
    return prior.from_normal(0.5 * np.random.default_rng(1).standard_normal((count, len(prior.names))))


def compute_expected_log_likelihood(likelihood, values):
    basin = likelihood.basin
    simulated_mm = floodfan.simulate(basin, values).to_numpy()[:, 0] / basin.m3s_per_mm
    table = pd.DataFrame({"simulated": simulated_mm, "observed": basin.flow_m3s / basin.m3s_per_mm})
    scored = table[likelihood.groups >= 0] ** 0.75
    count = len(scored) / 30
    squares = count * ((scored.simulated - scored.observed) ** 2).mean() + 0.02 * (scored.observed**2).mean()
    floods = table[likelihood.groups > 0].groupby(likelihood.groups[likelihood.groups > 0])
    peaks = floods.max()
    depths = floods.sum()
    depth_deviations = np.sqrt(0.2 * (0.2 * depths.observed).clip(3, 20) / depths.observed)
    scores = np.r_[
        np.log(peaks.simulated / peaks.observed) / 0.2,
        np.log(depths.simulated / depths.observed) / depth_deviations,
        np.log(simulated_mm[100:105].max() * basin.m3s_per_mm / 30) / 0.3,
    ]
    return -(count + 2) / 2 * np.log(squares) + (stats.t(4).logpdf(scores) - stats.t(4).logpdf(0)).sum()


def test_log_likelihood_matches_its_formula(problem):
    likelihood, prior = problem
    rows = draw_rows(prior, 3)
    expected = [compute_expected_log_likelihood(likelihood, dict(zip(prior.names, row, strict=True))) for row in rows]
    assert likelihood(rows) == pytest.approx(expected, rel=1e-6)


def test_log_likelihood_is_independent_of_batch_and_threads(problem, set_thread_count):
    likelihood, prior = problem
    rows = draw_rows(prior, 130)
    together = likelihood(rows)
    set_thread_count(1)
    np.testing.assert_array_equal(np.r_[likelihood(rows[:1]), likelihood(rows[1:15]), likelihood(rows[15:])], together)


def test_gradient_matches_finite_differences(problem):
    likelihood, prior = problem
    rows = prior.from_normal(np.vstack([np.zeros(len(prior.names)), 1e-5 * np.eye(len(prior.names))]))
    gradient, _ = likelihood.linearize(rows)
    log_likelihoods = likelihood(rows)
    assert gradient == pytest.approx(log_likelihoods[0] - log_likelihoods[1:], abs=1e-3 * abs(gradient).max())


def test_mode_is_as_high_as_that_of_another_optimizer():
    fixed = {name: value for name, value in TRUTH.items() if name not in ("K", "SM", "CS")}
    calibrator = build_calibrator(generate_known_table(days=800, step_h=24, seed=5), fixed=fixed)
    likelihood, prior = calibrator.build_problem(Candidate("textbook", has_snow=False))
    mode = find_posterior_mode(likelihood, prior)

    def compute_cost(point):
        return point @ point / 2 - mode.likelihood(prior.from_normal(point[None]))[0]

    assert compute_cost(mode.point) < optimize.minimize(compute_cost, np.zeros(3), method="Nelder-Mead").fun + 0.2


def test_shared_snowmelt_gives_the_likelihood_of_free_snow():
    table = generate_snowy_table(days=800, seed=1)
    shared, _ = build_calibrator(table, fixed=SNOW).build_problem(Candidate("textbook", has_snow=True))
    free, _ = build_calibrator(table).build_problem(Candidate("textbook", has_snow=True))
    assert shared(np.array([[*TRUTH.values()]])) == pytest.approx(free(np.array([[*(TRUTH | SNOW).values()]])))


def test_mode_without_observations_is_the_prior():
    calibrator = build_calibrator(generate_known_table(days=400, step_h=24, seed=5).drop(columns="flow_m3s"))
    mode = calibrator.find_mode(Candidate("extended", has_snow=False))
    np.testing.assert_array_equal(mode.point, 0)
    np.testing.assert_array_equal(mode.precision, np.eye(len(mode.point)))


def test_one_dry_gauging_is_not_taken_as_exact():
    table = generate_known_table(days=800, step_h=24, seed=5)
    table["flow_m3s"] = np.where(table.index == table.flow_m3s[400:].idxmin(), 0, np.nan)
    mode = build_calibrator(table).find_mode(Candidate("extended", has_snow=False))
    assert np.linalg.norm(mode.point) < 1.5


def test_redrawn_coordinates_keep_the_normal_approximation(problem):
    mode = find_posterior_mode(*problem)
    rng = np.random.default_rng(1)
    points = mode.redraw_coordinates(mode.draw_points(10_000, rng), np.arange(len(mode.point)) >= 15, rng)
    whitened = (points - mode.point) @ np.linalg.cholesky(mode.precision)
    assert whitened.T @ whitened / len(points) == pytest.approx(np.eye(len(mode.point)), abs=0.06)


def test_folds_are_consecutive_and_split_no_flood(problem):
    groups = problem[0].groups
    folds = assign_contiguous_folds(groups)
    assert (np.diff(folds) >= 0).all()
    assert np.bincount(folds[groups >= 0]) == pytest.approx(np.full(4, (groups >= 0).sum() / 4), rel=0.1)
    assert pd.Series(folds[groups > 0]).groupby(groups[groups > 0]).nunique().max() == 1


@pytest.mark.parametrize(
    ("extension", "expected"), [({}, "textbook"), ({"PC": 1.4, "FH": 10, "TS": 3, "SN": 40}, "extended")]
)
def test_cross_validation_finds_the_true_structure(calibrator, extension, expected):
    basin = calibrator.basin
    noise = np.exp(0.05 * np.random.default_rng(1).standard_normal(len(basin)))
    table = basin.table().assign(flow_m3s=floodfan.simulate(basin, TRUTH | extension).to_numpy()[:, 0] * noise)
    candidates = [Candidate("textbook", has_snow=False), Candidate("extended", has_snow=False)]
    candidate, scores = select_candidate(candidates, build_calibrator(table).build_problem, ignore_progress)
    assert candidate.structure == expected
    assert scores.peak_pass_rate[expected] > 0.8
