from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from known_basins import AREA_KM2, TRUTH, generate_known_table
from known_posteriors import is_uniform

import floodfan
from floodfan.calibration.data_requirements import select_floods
from floodfan.calibration.evaluation_cache import EvaluationCache
from floodfan.calibration.objectives import Likelihood
from floodfan.calibration.pipeline import calibrate_objective
from floodfan.calibration.plan import CalibrationPlan
from floodfan.domain.settings import Settings
from floodfan.fitting.pipeline import calibrate_and_train
from floodfan.inference.protocols import NanLog
from floodfan.inference.sampling import SAMPLING_METHODS
from floodfan.utils.progress import ignore_progress

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged")


def fix_all_except(*names):
    return {name: value for name, value in TRUTH.items() if name not in names}


@pytest.mark.parametrize(("is_regional", "tolerance", "max_width"), [(False, 0.08, 0.2), (True, 0.15, 0.5)])
def test_true_parameters_of_synthetic_basin_are_recovered(scheme, is_regional, tolerance, max_width):
    """The regional procedure limits the weight of the record, so its posterior is wider."""
    posterior = scheme.posterior if is_regional else floodfan.calibrate(scheme.record, seed=3)
    assert posterior.converged
    assert posterior.names == tuple(TRUTH)
    intervals = dict(zip(TRUTH, np.quantile(posterior.draws, [0.005, 0.995], axis=(0, 1)).T, strict=True))
    assert [name for name, (low, high) in intervals.items() if not low < TRUTH[name] < high] == []
    summary = posterior.summary()
    for name in ("K", "SM", "CS", "L", "CG"):
        assert summary["median"][name] == pytest.approx(TRUTH[name], rel=tolerance)
        assert summary.q95[name] - summary.q05[name] < max_width * TRUTH[name]


@pytest.mark.parametrize("method", SAMPLING_METHODS)
def test_each_sampler_matches_posterior_from_quadrature(basin, method):
    prior = {"distribution": "triangular", "low": 0.01, "mode": 0.45, "high": 0.99}
    sampler = {"method": method, "draws": 300 if method in ("arms", "mixture") else 1000}
    if method == "mh":
        sampler["proposal"] = {"CS": {"distribution": "cauchy", "loc": 0.55, "scale": 0.01}}
    settings = {"fixed": fix_all_except("CS"), "priors": {"CS": prior}, "sampler": sampler}
    posterior = floodfan.calibrate(basin.until("2003-01-01"), settings=settings)
    grid = np.linspace(0.5, 0.6, 2000)
    log_likelihoods = posterior.log_likelihood(grid[:, None])
    cumulative = (np.exp(log_likelihoods - log_likelihoods.max()) * (0.99 - grid)).cumsum()
    assert posterior.method == method
    assert is_uniform(np.interp(posterior.draws, grid, cumulative / cumulative[-1]))


def test_parameters_that_are_neither_sampled_nor_fixed_are_optimised(basin):
    posterior = floodfan.calibrate(basin, settings={"vary": ["cs"], "fixed": {"EX": 1.4}})
    assert posterior.names == ("CS",)
    assert posterior.converged
    assert set(posterior.table()) == {"chain", "draw", *TRUTH}
    assert posterior.fixed["EX"] == 1.4
    assert [posterior.fixed[name] for name in ("K", "SM", "L")] == pytest.approx([0.9, 32, 8.5], rel=0.08)


@dataclass(frozen=True)
class GaussianObjective:
    """An `Objective` that runs no model: K and CS are independent and normal."""

    fixed: dict

    def __call__(self, rows):
        means = [mean for name, mean in {"K": 1.2, "CS": 0.4}.items() if name not in self.fixed]
        return -0.5 * (((rows - means) / 0.05) ** 2).sum(1)

    def compute_loss(self, rows):
        return np.log1p(-self(rows))

    def condition_on_optimum(self, optimum, sampled_names):
        return GaussianObjective({name: value for name, value in optimum.items() if name not in sampled_names})


def test_custom_objective_is_optimised_and_sampled(basin):
    settings = Settings(fixed=fix_all_except("K", "CS"), vary=["CS"])
    objective = GaussianObjective(settings.fixed)
    calibration = calibrate_objective(objective, basin, settings, 1, EvaluationCache(), ignore_progress, NanLog())
    assert calibration.posterior.fixed["K"] == pytest.approx(1.2, abs=0.005)
    assert calibration.posterior.draws.mean() == pytest.approx(0.4, abs=0.005)
    assert calibration.posterior.draws.std() == pytest.approx(0.05, rel=0.1)


def test_posterior_is_independent_of_gap_affected_flow_and_thread_count(set_thread_count):
    table = generate_known_table(days=800, step_h=24, seed=2)
    table.loc["2002-03-01":"2002-03-05", "rain_mm"] = np.nan
    table.loc["2002-08-01":"2002-08-20", "flow_m3s"] = np.nan
    altered_table = table.copy()
    altered_table.loc["2002-03-01":"2002-04-20", "flow_m3s"] *= 3

    def calibrate(record, thread_count):
        set_thread_count(thread_count)
        basin = floodfan.read_basin(record, area_km2=AREA_KM2)
        with pytest.warns(UserWarning, match="2002-03-01.*2002-03-05"):
            # The callback's return value must not stop the optimiser.
            posterior = floodfan.calibrate(
                basin, seed=5, settings={"vary": ["K", "SM", "CS"]}, progress=lambda *_: thread_count > 1
            )
        return posterior.table()

    pd.testing.assert_frame_equal(calibrate(table, 1), calibrate(altered_table, 3), check_exact=True)


def test_holdout_scores_come_from_fit_on_earlier_rows_only(scheme):
    earlier_record = scheme.record.head(scheme.trial.first_row)
    floods = [flood for flood in select_floods(scheme.record, scheme.settings) if flood.end_row <= len(earlier_record)]
    plan = CalibrationPlan.prepare(scheme.record, scheme.settings, 3, EvaluationCache())
    _, forecaster = calibrate_and_train(earlier_record, floods, plan, ignore_progress)
    expected = replace(scheme, forecaster=forecaster).hindcast(scheme.record, leads="6h,24h", rain="unknown").scores
    stored = scheme.trial.scores.set_index(["rain", "lead_h", "subset"]).loc["unknown"]
    np.testing.assert_allclose(stored.loc[expected.index], expected, rtol=1e-12)


def test_flood_sensitivity_ranks_routing_above_deep_soil_parameters(basin):
    total_indices = floodfan.sensitivity(basin, settings={"likelihood": "floods_integrated"}).total
    assert total_indices.is_monotonic_decreasing
    assert set(total_indices.index) == set(TRUTH)
    assert total_indices[["CS", "L", "SM"]].min() > 10 * total_indices[["C", "DM", "LM"]].max()


K_ONLY_SETTINGS = {"fixed": fix_all_except("K"), "sampler": {"draws": 16}}


@pytest.fixture
def inject_nan_above(monkeypatch):
    """Return a function that makes the likelihood NaN wherever its first parameter, K, exceeds a limit."""
    compute_log_likelihood = Likelihood.__call__

    def inject(limit):
        def compute_with_nan(self, rows):
            return np.where(rows[:, 0] > limit, np.nan, compute_log_likelihood(self, rows))

        monkeypatch.setattr(Likelihood, "__call__", compute_with_nan)

    return inject


def test_calibration_rejects_nan_runs_and_reports_their_complete_parameter_set(daily_basin, inject_nan_above):
    inject_nan_above(1.3)
    with pytest.warns(UserWarning) as caught:
        posterior = floodfan.calibrate(daily_basin, settings=K_ONLY_SETTINGS)
    example = posterior.nan_examples[0]
    assert example["K"] > 1.3
    assert example == TRUTH | {"K": example["K"]}
    assert any(f"K = {example['K']:.6g}, B = 0.35" in str(warning.message) for warning in caught)
    assert np.median(posterior.draws) == pytest.approx(TRUTH["K"], abs=0.1)


def test_sensitivity_stays_finite_and_reports_nan_runs(daily_basin, inject_nan_above):
    inject_nan_above(1.7)
    with pytest.warns(UserWarning, match=r"K = 1\.7"):
        assert np.isfinite(floodfan.sensitivity(daily_basin)).all(axis=None)


@pytest.mark.parametrize("function", [floodfan.calibrate, floodfan.fit])
def test_likelihood_that_is_always_nan_raises_error_with_example(daily_basin, inject_nan_above, function):
    inject_nan_above(0)
    with raises_input_error("calibration.no_finite_likelihood", name="K"):
        function(daily_basin, settings=K_ONLY_SETTINGS)
