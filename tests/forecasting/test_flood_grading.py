"""`grade`, on synthetic floods whose true model is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error
from known_causes import generate_basin, grade_known_causes

import floodfan
from floodfan import grade
from floodfan.demo.synthetic import TRUE_PARAMETERS
from floodfan.domain.basin_config import RatingCurve
from floodfan.reports.summaries.grading import build_cause_table, build_grade_table, describe_cause, describe_timeliness
from floodfan.utils.messages import LANGUAGES
from floodfan.verification.failure_causes import CAUSES

LOW_PARAMETERS = TRUE_PARAMETERS | {"K": 1.6}


@pytest.fixture(scope="module")
def hourly_basin():
    return generate_basin(12, seed=3)


@pytest.fixture(scope="module")
def failures():
    return grade_known_causes(6, seed=4)


def build_curve(datum_m, max_m3s=3000, **fields):
    """Return a curve that rises 1 m for each 100 m³/s."""
    return RatingCurve(level_m=[datum_m, datum_m + max_m3s / 100], flow_m3s=[0, max_m3s], **fields)


def add_rating(basin, curves, level_m):
    return replace(basin, level_m=level_m, config=basin.config.model_copy(update={"rating": curves}))


def test_hydrographs_and_errors_match_simulate(hourly_basin):
    result = grade(hourly_basin, LOW_PARAMETERS)
    expected_m3s = floodfan.simulate(hourly_basin, LOW_PARAMETERS)[0]
    np.testing.assert_allclose(result.hydrographs.simulated, expected_m3s[result.hydrographs.time])
    peaks_m3s = result.hydrographs.groupby("flood")[["observed", "simulated"]].max()
    is_passed = abs(peaks_m3s.simulated / peaks_m3s.observed - 1) <= 0.2
    assert 0 < is_passed.mean() == result.grades.peak["calibration"] < 1


def test_aliases_and_total_capacity_give_the_same_table(hourly_basin):
    aliases = {"K": "kc", "IM": "IMP", "UM": "WUM", "KI": "KSS"}
    parameters = {aliases.get(name, name): value for name, value in TRUE_PARAMETERS.items() if name != "DM"}
    actual = grade(hourly_basin, parameters | {"WM": 130}, floods=3).table
    pd.testing.assert_frame_equal(actual, grade(hourly_basin, TRUE_PARAMETERS, floods=3).table)


def test_grade_is_confirmed_only_on_enough_unseen_floods(hourly_basin):
    result = grade(hourly_basin, TRUE_PARAMETERS, floods=60, tuned_until="2008-12-31")
    assert ((result.table.start.dt.year > 2008) == (result.table.period == "test")).all()
    assert result.grades.provisional.to_dict() == {"calibration": True, "test": False}
    assert "reports.use_official" in list_codes(result.verdict.details)


@pytest.mark.parametrize(
    ("arguments", "expected_code"),
    [
        ({"floods": 60}, "grading.may_be_tuned"),
        ({"floods": 49, "tuned_until": "2008-12-31"}, "grading.provisional"),
        ({"floods": 60, "tuned_until": "2011-12-31"}, "grading.provisional"),
        (
            {"floods": 60, "tuned_until": "2008-12-31", "settings": {"tolerances": {"peak_share": 0.3}}},
            "grading.nonstandard_tolerances",
        ),
    ],
)
def test_qualified_grade_permits_no_use(hourly_basin, arguments, expected_code):
    result = grade(hourly_basin, TRUE_PARAMETERS, **arguments)
    assert result.grades.provisional.all()
    assert expected_code in list_codes([result.verdict.headline])
    assert not {"reports.use_official", "reports.use_reference"} & set(list_codes(result.verdict.details))


def test_timeliness_is_graded_with_a_stated_delay(hourly_basin):
    result = grade(hourly_basin, TRUE_PARAMETERS, settings={"tolerances": {"issue_delay_h": 0.5}})
    assert result.grades.timeliness["calibration"] == pytest.approx(1 - 0.5 / result.table.lead_h.median())
    assert "grading.timeliness_graded" in list_codes(describe_timeliness(result))
    assert "grading.item_timeliness" in list_codes(row[0] for row in build_grade_table(result).rows)


def test_peak_level_uses_the_curve_of_its_date(hourly_basin):
    datum_m = np.where(hourly_basin.times.year < 2007, 10, 15)
    curves = [build_curve(10), build_curve(15, start="2007-01-01")]
    basin = add_rating(hourly_basin, curves, datum_m + hourly_basin.flow_m3s / 100)
    table = grade(basin, LOW_PARAMETERS).table
    assert table.peak_level_observed.all()
    np.testing.assert_allclose(table.peak_level_error_m, (table.simulated_peak_m3s - table.observed_peak_m3s) / 100)


def test_outdated_curve_fails_levels_but_not_the_overall_grade(hourly_basin):
    basin = add_rating(hourly_basin, [build_curve(10)], 15 + hourly_basin.flow_m3s / 100)
    result = grade(basin, TRUE_PARAMETERS, floods=10)
    assert result.grades.loc["calibration", ["peak_level", "grade"]].tolist() == [0, "A"]
    assert set(result.table.cause) == {"rating"}
    np.testing.assert_allclose(result.table.rating_residual_m, -5)


def test_rating_is_fitted_if_none_is_configured(hourly_basin):
    table = grade(replace(hourly_basin, level_m=10 + hourly_basin.flow_m3s / 100), TRUE_PARAMETERS).table
    assert np.median(abs(table.simulated_peak_level_m - 10 - table.simulated_peak_m3s / 100)) < 0.01


def test_failure_above_the_curve_is_attributed_to_its_extrapolation(hourly_basin):
    basin = add_rating(hourly_basin, [build_curve(10, max_m3s=500)], hourly_basin.level_m)
    table = grade(basin, LOW_PARAMETERS).table.query("peak_rating == 'fail'")
    assert not table.peak_level_observed.any()
    assert 0 < (table.cause == "beyond_rating").sum() == (table.observed_peak_m3s > 500).sum() < len(table)


def test_runoff_that_exceeds_the_rain_is_stated(hourly_basin):
    result = grade(replace(hourly_basin, rain_mm=0.2 * hourly_basin.rain_mm), TRUE_PARAMETERS, floods=3)
    codes = list_codes(row[-1] for row in build_cause_table(result).rows)
    assert codes.count("grading.evidence_runoff_exceeds_rain") == 3


def test_failure_of_a_routed_flood_is_attributed_to_its_inflow(hourly_basin):
    inflow_m3s = 9 * hourly_basin.flow_m3s[:, None]
    basin = replace(hourly_basin, flow_m3s=10 * hourly_basin.flow_m3s, inflows=("dam",), upstream_m3s=0.85 * inflow_m3s)
    basin = replace(basin, config=basin.config.model_copy(update={"upstream_reaches": 0}))
    assert set(grade(basin, TRUE_PARAMETERS, floods=5).table.cause) == {"inflow"}


@pytest.mark.parametrize(
    "cause", ["rain_low", "rain_high", "wetness", "missing_rain", "timing", "flat_peak", "sharp_peak", "snow"]
)
def test_known_cause_is_named_for_most_failures(failures, cause):
    causes = failures.cause[failures.true_cause == cause]
    assert len(causes) >= 5
    assert (causes == cause).mean() >= (0.5 if cause in ("wetness", "snow") else 0.8)


def test_evidence_recovers_the_injected_error(failures):
    medians = failures.groupby("true_cause")[["rain_factor", "lag_h"]].median()
    assert medians.rain_factor["rain_low"] == pytest.approx(1 / 0.7, rel=0.07)
    assert medians.lag_h["timing"] == 6


@pytest.mark.parametrize("language", LANGUAGES)
def test_every_cause_has_a_text(failures, language):
    row = failures.iloc[0].to_dict()
    texts = {describe_cause(row | {"cause": cause}).render(language) for cause in CAUSES}
    assert len(texts) == len(CAUSES)
    assert not any("grading." in text for text in texts)


def test_result_without_intervals_is_saved_with_its_page(hourly_basin, tmp_path):
    result = grade(hourly_basin, LOW_PARAMETERS, floods=3)
    result.save(tmp_path)
    assert pd.read_csv(tmp_path / "floods.csv").cause.fillna("").tolist() == result.table.cause.tolist()
    assert result.table.flood[0] in (tmp_path / "report.html").read_text("utf-8")


def test_several_sets_are_refused(hourly_basin):
    with raises_input_error("grading.one_set_required", set_count=2):
        grade(hourly_basin, pd.DataFrame([TRUE_PARAMETERS] * 2))


def test_record_without_flow_is_refused(hourly_basin):
    with raises_input_error("grading.no_floods"):
        grade(replace(hourly_basin, flow_m3s=np.full(len(hourly_basin), np.nan)), TRUE_PARAMETERS)
