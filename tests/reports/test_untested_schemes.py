"""The verdicts, pages and figures of schemes that have no test, or no sampled parameter."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error

import floodfan
from floodfan.domain.settings import FloodMark
from floodfan.reports.pages import render_scheme_page
from floodfan.utils.messages import Message


@pytest.fixture(scope="module")
def short_scheme(scheme):
    return replace(scheme, trial=None, sensitivity=scheme.sensitivity[:0])


@pytest.fixture(scope="module")
def ungauged_scheme(short_scheme):
    record = replace(short_scheme.record, flow_m3s=np.full(len(short_scheme.record), np.nan))
    return replace(short_scheme, forecaster=replace(short_scheme.forecaster, record=record, checkpoints=None))


def test_verdict_says_that_there_is_no_test_or_grade(short_scheme, ungauged_scheme):
    assert list_codes([short_scheme.verdict.headline])[1:] == [
        "reports.scheme_too_short_to_test",
        "reports.no_grade_without_test",
    ]
    assert list_codes([ungauged_scheme.verdict.headline])[1] == "reports.scheme_ungauged"


def test_page_says_that_there_are_no_scores(ungauged_scheme):
    assert str(Message("pages.no_scores_help")) in render_scheme_page(ungauged_scheme)


def test_default_figure_draws_no_observed_flow(ungauged_scheme):
    (line,) = floodfan.plot(ungauged_scheme).axes[1].lines
    assert line.get_label() == str(Message("figures.simulated_from_rain"))


@pytest.mark.parametrize(
    ("kind", "expected_code"),
    [
        ("largest_flood", "figures.no_test"),
        ("reliability", "figures.no_test"),
        ("sensitivity", "figures.no_sensitivity"),
    ],
)
def test_figure_without_data_is_refused(short_scheme, kind, expected_code):
    with raises_input_error(expected_code):
        floodfan.plot(short_scheme, kind)


@pytest.mark.parametrize(("tuned_until", "is_qualified"), [(None, True), ("2001-06-30", False)])
def test_grade_of_given_parameters_is_qualified_unless_their_tuning_ended_earlier(scheme, tuned_until, is_qualified):
    values = {"fixed": scheme.parameters.value.to_dict(), "fixed_tuned_until": tuned_until}
    study = replace(scheme.trial.floods, settings=scheme.settings.model_copy(update=values))
    codes = list_codes([replace(scheme, trial=replace(scheme.trial, floods=study)).verdict.headline])
    assert ("grading.may_be_tuned" in codes) == is_qualified
    assert ("reports.unseen_part" in codes) != is_qualified


def test_floods_needs_observed_flow(ungauged_scheme):
    with raises_input_error("grading.no_flow"):
        ungauged_scheme.floods()


def test_only_a_marked_flood_of_an_ungauged_scheme_is_in_sample(ungauged_scheme, scheme):
    time = scheme.record.times[np.argmax(scheme.record.flow_m3s[2000:]) + 2000]
    settings = scheme.settings.model_copy(update={"flood_marks": [FloodMark(time=time, peak_m3s=100)]})
    table = replace(ungauged_scheme, settings=settings).floods(scheme.record, floods=5).table
    assert table.observed_peak_time[table.period == "calibration"].tolist() == [time]


def test_page_marks_the_chosen_structure(short_scheme):
    structure = short_scheme.provenance.structure
    scores = pd.DataFrame({"snow": [False, True], "log_score": [0, -12.3], "peak_pass_rate": np.nan}, [structure] * 2)
    page = render_scheme_page(
        replace(short_scheme, calibration=replace(short_scheme.calibration, structure_scores=scores))
    )
    assert page.count(str(Message("pages.chosen", structure=""))) == 1
    assert "−12.3" in page


@pytest.mark.parametrize(
    ("step_count", "expected_code"), [(0, "reports.check_no_flow"), (1200, "reports.check_little_flow")]
)
def test_check_cautions_that_a_scheme_would_rest_on_other_basins(table, step_count, expected_code):
    flow_m3s = table.flow_m3s[len(table) - step_count :]
    assert floodfan.check(table.assign(flow_m3s=flow_m3s), area_km2=300).verdict.cautions[0].code == expected_code
