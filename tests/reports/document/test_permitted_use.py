from dataclasses import replace

import pytest
from assertions import list_codes

from floodfan.reports.document.permitted_use import assess_permitted_use
from floodfan.verification.grades import Tolerances

OFFICIAL = "document.official_forecasts"
REFERENCE = "document.reference_forecasts"


def list_conclusion_codes(scheme):
    return list_codes([assess_permitted_use(scheme).conclusion])


@pytest.mark.parametrize(
    ("calibration_nse", "test_nse", "expected_codes"),
    [
        (0.95, 0.95, ["document.use_permitted", "reports.grade_a", OFFICIAL]),
        (0.95, 0.8, ["document.use_permitted", "reports.grade_b", OFFICIAL]),
        (0.6, 0.95, ["document.use_permitted", "reports.grade_c", REFERENCE]),
        (0.95, 0.4, ["document.use_ungraded"]),
        (0.4, 0.95, ["document.use_ungraded"]),
    ],
)
def test_use_follows_the_lower_grade_of_both_periods(build_graded_scheme, calibration_nse, test_nse, expected_codes):
    scheme = build_graded_scheme(nse=[calibration_nse] * 45 + [test_nse] * 15)
    assert list_conclusion_codes(scheme) == expected_codes


def test_unconverged_scheme_has_no_grade(format_3_scheme):
    assert set(format_3_scheme.trial.floods.grades.grade) == {"A"}
    assert list_conclusion_codes(format_3_scheme) == ["document.use_not_converged"]


def test_scheme_without_test_floods_has_no_grade(build_graded_scheme):
    assert list_conclusion_codes(build_graded_scheme(period="calibration")) == ["document.use_untested"]


def test_scheme_without_holdout_has_no_grade(build_graded_scheme):
    assert list_conclusion_codes(replace(build_graded_scheme(), trial=None)) == ["document.use_untested"]


def assert_provisional(scheme, expected_code):
    use = assess_permitted_use(scheme)
    assert use.conclusion.code == "document.use_provisional"
    assert len(use.reservations) == 1
    assert expected_code in list_codes(use.reservations)


def test_too_few_floods_are_a_reservation(build_graded_scheme):
    assert_provisional(build_graded_scheme(49), "grading.actual_sample")


def test_looser_tolerance_is_a_reservation(build_graded_scheme):
    scheme = build_graded_scheme(settings={"tolerances": Tolerances(peak_share=0.3)})
    assert_provisional(scheme, "grading.nonstandard_tolerances")


def test_given_parameters_are_a_reservation(build_graded_scheme, format_3_scheme):
    scheme = build_graded_scheme(settings={"fixed": format_3_scheme.parameters.value.to_dict()})
    assert_provisional(scheme, "grading.may_be_tuned")


def test_tuning_within_the_holdout_is_a_reservation(build_graded_scheme):
    assert_provisional(build_graded_scheme(settings={"fixed_tuned_until": "2002-12-31"}), "reports.scheme_untested")


def test_scores_of_an_earlier_model_are_a_reservation(build_graded_scheme):
    scheme = build_graded_scheme()
    assert_provisional(replace(scheme, trial=replace(scheme.trial, model_version=1)), "reports.scheme_not_rescored")


def test_unconverged_holdout_fit_is_a_reservation(build_graded_scheme):
    scheme = build_graded_scheme()
    trial = replace(scheme.trial, converged=False, floods=replace(scheme.trial.floods, converged=False))
    assert_provisional(replace(scheme, trial=trial), "document.holdout_not_converged")
