import numpy as np
import pandas as pd
import pytest
from scipy import stats

from floodfan.verification.grades import (
    Tolerances,
    compute_flood_errors,
    compute_level_errors,
    compute_max_delays_h,
    compute_rain_to_peak_h,
    estimate_grade_limits,
    estimate_pass_rate_limits,
    grade_floods,
    grade_timeliness,
)

HOURS = np.arange(61.0)


def build_triangle(peak_m3s=100, peak_h=30):
    """Return a hydrograph whose sum is 10 x `peak_m3s`."""
    return peak_m3s * np.maximum(1 - abs(HOURS - peak_h) / 10, 0)


def compute_errors(forecast, observed=None, *, basis_m3s=0, lead_h=5, step_h=1, m3s_per_mm=20, **tolerances):
    return compute_flood_errors(
        forecast,
        build_triangle() if observed is None else observed,
        basis_m3s=basis_m3s,
        lead_h=lead_h,
        step_h=step_h,
        m3s_per_mm=m3s_per_mm,
        tolerances=Tolerances(**tolerances),
    )


@pytest.mark.parametrize(
    ("peak_m3s", "expected_rating"), [(105, "excellent"), (90, "good"), (120, "pass"), (80, "pass"), (120.1, "fail")]
)
def test_peak_is_rated_against_20_percent_tolerance(peak_m3s, expected_rating):
    errors = compute_errors(build_triangle(peak_m3s))
    assert errors["peak_rating"] == expected_rating
    assert errors["peak_error"] == pytest.approx(peak_m3s / 100 - 1)
    assert compute_errors(build_triangle(peak_m3s), peak_share=0.04)["peak_rating"] == "fail"


@pytest.mark.parametrize(("lead_h", "step_h", "tolerance_steps"), [(5, 1, 3), (20, 1, 6), (6, 6, 1)])
def test_peak_time_tolerance_is_30_percent_of_lead_or_3_hours_or_one_step(lead_h, step_h, tolerance_steps):
    at_limit = compute_errors(build_triangle(peak_h=30 + tolerance_steps), lead_h=lead_h, step_h=step_h)
    beyond_limit = compute_errors(build_triangle(peak_h=31 + tolerance_steps), lead_h=lead_h, step_h=step_h)
    assert at_limit["peak_time_rating"] == "pass"
    assert at_limit["peak_time_error_h"] == tolerance_steps * step_h
    assert beyond_limit["peak_time_rating"] == "fail"


def test_monotonic_forecast_fails_peak_time_at_any_tolerance():
    assert compute_errors(100 - HOURS, lead_h=1000)["peak_time_rating"] == "fail"


@pytest.mark.parametrize(("depth_mm", "tolerance_mm"), [(5, 3), (50, 10), (500, 20)])
def test_depth_tolerance_is_20_percent_within_3_to_20_mm(depth_mm, tolerance_mm):
    at_limit, beyond_limit = (
        compute_errors(build_triangle(100 * (1 + factor * tolerance_mm / depth_mm)), m3s_per_mm=1000 / depth_mm)
        for factor in (1, 1.01)
    )
    assert at_limit["depth_rating"] == "pass"
    assert at_limit["observed_depth_mm"] == pytest.approx(depth_mm)
    assert at_limit["depth_error_mm"] == pytest.approx(tolerance_mm)
    assert beyond_limit["depth_rating"] == "fail"


def test_depth_is_unchanged_if_every_other_observation_is_missing():
    observed = np.where(HOURS % 2, np.nan, build_triangle())
    assert compute_errors(build_triangle(), observed)["observed_depth_mm"] == pytest.approx(50)


@pytest.mark.parametrize(("errors_m3s", "expected_count"), [([5, -5, 20, -20], 4), ([5.1, 0, 20.1, 0], 2)])
def test_step_tolerance_is_20_percent_of_change_or_5_percent_of_flow(errors_m3s, expected_count):
    observed = np.array([100.0, 100, 200, 200])
    assert compute_errors(observed + errors_m3s, observed, basis_m3s=100)["steps_passed"] == expected_count


@pytest.mark.parametrize(("pass_count", "expected_grade"), [(17, "A"), (16, "B"), (14, "B"), (12, "C"), (11, "none")])
def test_grade_limits_are_pass_rates_of_85_70_and_60_percent(pass_count, expected_grade):
    rows = [compute_errors(build_triangle(100 if index < pass_count else 150)) for index in range(20)]
    grades = grade_floods(pd.DataFrame(rows), Tolerances())
    assert grades["peak"] == pass_count / 20
    assert grades["peak_grade"] == expected_grade
    assert grades["peak_time_grade"] == "A"


@pytest.mark.parametrize(
    ("nse", "expected_grade"), [(0.91, "A"), (0.9, "B"), (0.5, "C"), (0.49, "none"), (np.nan, "none")]
)
def test_nse_limit_is_exclusive_only_for_grade_a(nse, expected_grade):
    errors = pd.DataFrame([compute_errors(build_triangle()) | {"nse": nse}])
    assert grade_floods(errors, Tolerances())["nse_grade"] == expected_grade


def test_rain_to_peak_time_starts_at_end_of_main_rain():
    rain_mm = np.zeros(61)
    rain_mm[[18, 20, 27, 40]] = 20, 12, 3, 50
    assert compute_rain_to_peak_h(rain_mm, build_triangle(), 2) == 20


@pytest.mark.parametrize(
    ("rise_m", "flow_margin_m", "tolerance_m"), [(3, 0.05, 0.6), (0.2, 0.05, 0.1), (0.2, 0.15, 0.15)]
)
def test_level_tolerance_is_20_percent_of_rise_with_two_floors(rise_m, flow_margin_m, tolerance_m):
    at_limit, beyond_limit = (
        compute_level_errors(
            50 - factor * tolerance_m, 50, basis_m=50 - rise_m, flow_margin_m=flow_margin_m, tolerances=Tolerances()
        )
        for factor in (1, 1.01)
    )
    assert at_limit["peak_level_error_m"] == pytest.approx(-tolerance_m)
    assert at_limit["peak_level_rating"] == "pass"
    assert beyond_limit["peak_level_rating"] == "fail"


@pytest.mark.parametrize(
    ("lead_h", "delay_h", "coefficient", "expected_grade"),
    [
        (10, 0.5, 0.95, "A"),
        (5, 0.5, 0.9, "B"),
        (2, 0.5, 0.75, "C"),
        (1, 0.5, 0.5, "none"),
        (0, 0, 0, "none"),
        (90, 0.9, 0.99, "C"),
    ],
)
def test_timeliness_grade_limits_both_coefficient_and_delay(lead_h, delay_h, coefficient, expected_grade):
    grades = grade_timeliness(lead_h, Tolerances(issue_delay_h=delay_h))
    assert grades == {"timeliness": pytest.approx(coefficient), "timeliness_grade": expected_grade}


def test_timeliness_is_not_graded_without_a_stated_delay():
    assert grade_timeliness(4, Tolerances()) == {}
    assert compute_max_delays_h(4, Tolerances()) == pytest.approx([0.2, 0.6, 1])


@pytest.mark.parametrize(("pass_count", "flood_count"), [(0, 1), (1, 1), (7, 10), (10, 10), (41, 50)])
def test_pass_rate_limits_match_exact_binomial_test(pass_count, flood_count):
    expected = stats.binomtest(pass_count, flood_count).proportion_ci(0.9)
    assert estimate_pass_rate_limits(pass_count, flood_count) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("flood_count", "expected_grade"), [(1, "none"), (5, "none"), (6, "C"), (9, "B"), (19, "A")])
def test_perfect_floods_confirm_a_grade_only_in_sufficient_number(flood_count, expected_grade):
    limits = estimate_grade_limits(pd.DataFrame([compute_errors(build_triangle())] * flood_count), Tolerances())
    assert limits["lowest_grade"] == expected_grade
    assert limits["highest_grade"] == "A"


def test_nse_limits_match_t_interval():
    nse = [0.5, 0.8, 0.7, 0.6]
    limits = estimate_grade_limits(pd.DataFrame([compute_errors(build_triangle())] * 4).assign(nse=nse), Tolerances())
    expected = stats.ttest_1samp(nse, 0).confidence_interval(0.9)
    assert (limits["nse_lower"], limits["nse_upper"]) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("values", "expected_names"),
    [
        ({"peak_share": 0.3}, ["peak_share"]),
        ({"min_flood_count": 25, "issue_delay_h": 1}, []),
        ({"min_flood_count": 24}, ["min_flood_count"]),
    ],
)
def test_departures_from_the_standard_are_named(values, expected_names):
    assert Tolerances(**values).nonstandard_names == expected_names
