from datetime import timedelta

import numpy as np
import pytest
from assertions import raises_input_error
from bulletin_fixtures import advance_replay, create_draft
from console_fixtures import SINGLE
from hypothesis import given, settings
from hypothesis import strategies as st

from floodfan.utils.messages import Message
from floodfan.workspace.bulletins.adjustments import reshape_hydrograph


def test_reshaping_scales_the_rise_and_the_recession():
    hydrograph = reshape_hydrograph(np.array([10.0, 20, 30, 24, 12]), peak=50, peak_index=2)
    assert hydrograph == pytest.approx([10, 30, 50, 40, 20])


def test_reshaping_stretches_each_limb_in_time():
    hydrograph = reshape_hydrograph(np.array([10.0, 30, 24, 18, 12]), peak=30, peak_index=2)
    assert hydrograph == pytest.approx([10, 20, 30, 21, 12])


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.floats(0, 1e4, width=16), min_size=2, max_size=30), st.floats(0, 1e4), st.data())
def test_reshaped_hydrograph_starts_at_the_present_and_has_the_issued_peak(median, peak, data):
    peak_index = data.draw(st.integers(1, len(median) - 1))
    hydrograph = reshape_hydrograph(np.array(median), peak, peak_index)
    assert len(hydrograph) == len(median)
    assert hydrograph[0] == median[0]
    assert hydrograph[peak_index] == hydrograph[1:].max() == peak
    assert hydrograph.min() >= 0


def test_level_above_the_warning_level_sets_the_color_the_flow_and_the_text(workspace):
    draft = create_draft(workspace, SINGLE, peak=14.5)
    (section,) = draft.content.sections
    (text,) = draft.document.sections
    assert (section.model_color, text.color) == ("plain", "yellow")
    assert section.issued_peaks["flow_m3s"] == pytest.approx(375, rel=1e-4)  # halfway between 13 m and 16 m
    assert max(text.hydrograph) == 14.5
    model_level = f"{section.model_peaks['level_m']:.2f} m"
    assert [cell.en for cell in text.peaks.rows[0][1:3]] == ["14.50 m", model_level]
    assert "14.50" in text.lead.zh
    assert section.forecast.critical_rainfall_text not in [item for part in text.lists for item in part.items]
    assert text.alert != section.forecast.alert
    assert text.stages.headers[-1].en == Message("issuing.model_probability").render("en")


def test_flow_is_converted_to_the_level_that_determines_the_color(workspace):
    draft = create_draft(workspace, SINGLE, peak=150, quantity="flow_m3s")
    assert draft.content.sections[0].issued_peaks["level_m"] == 13
    assert draft.stations[0].color == "yellow"


@pytest.mark.parametrize(("peak_m3s", "expected_color"), [(250, "yellow"), (650, "orange")])
def test_raised_peak_never_lowers_the_color(workspace, peak_m3s, expected_color):
    draft = create_draft(workspace, "Town", peak=peak_m3s)
    assert draft.content.sections[0].model_color == "yellow"  # by its probability; 250 m³/s reaches only blue
    assert draft.stations[0].color == expected_color


def test_peak_that_is_lowered_below_a_threshold_lowers_the_color(workspace):
    section = create_draft(workspace, "Town", peak=200).content.sections[0]
    fan = section.forecast.fans[0]
    higher_fan = fan.model_copy(update={"peak": fan.peak.model_copy(update={"q50": 320})})
    forecast = section.forecast.model_copy(update={"fans": [higher_fan]})
    assert section.model_copy(update={"forecast": forecast}).issued_color == "plain"


def test_calm_color_above_a_threshold_requires_confirmation_and_is_stated(workspace):
    with raises_input_error("issuing.color_too_low"):
        create_draft(workspace, SINGLE, peak=14.5, color="plain")
    (text,) = create_draft(workspace, SINGLE, peak=14.5, color="plain", is_lower_color_confirmed=True).document.sections
    assert (text.color, len(text.warnings)) == ("plain", 1)


def test_stale_forecast_cannot_get_an_all_clear(workspace):
    advance_replay(workspace, 12)
    assert create_draft(workspace, SINGLE).stations[0].color == "doubt"
    with raises_input_error("issuing.all_clear_refused"):
        create_draft(workspace, SINGLE, color="plain")


def test_level_may_reach_the_highest_warning_line_that_the_model_misses(workspace):
    assert create_draft(workspace, SINGLE, peak=15.6).stations[0].color == "orange"  # over 5 times the model's flow


def test_implausible_adjustments_are_refused(workspace):
    for name, peak in (SINGLE, 125), (SINGLE, 1.25), ("Town", 2000), ("Town", 20), ("Dam", 1215), ("Dam", 12.15):
        with raises_input_error("issuing.peak_implausible", station=name):
            create_draft(workspace, name, peak=peak)
    for hours in 0, 49:
        with raises_input_error("issuing.time_outside"):
            create_draft(workspace, SINGLE, peak_time=workspace.get_clock().replay_time + timedelta(hours=hours))
    for name, quantity in ("Dam", "flow_m3s"), ("Town", "level_m"):
        with raises_input_error("issuing.quantity_not_adjustable"):
            create_draft(workspace, name, peak=300, quantity=quantity)
