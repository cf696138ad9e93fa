import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error

import floodfan
from floodfan.hydrology.auxiliary_runoff import AuxiliaryRunoffModel
from floodfan.hydrology.basin_model import list_parameter_names
from floodfan.hydrology.routing import RiverNetwork
from floodfan.storage import format_1
from floodfan.utils.messages import Message

SENTENCE = "Rain is the mean of 3 gauges."


@pytest.mark.parametrize("result_name", ["scheme", "rules"])
def test_english_notes_are_preserved_verbatim(format_1_samples, edit_json, result_name):
    edit_json(format_1_samples / result_name / f"{result_name}.json", {"record.reading_notes": [SENTENCE]})
    (note,) = floodfan.load(format_1_samples / result_name).record.input_notes
    assert note == Message.from_text(SENTENCE)
    assert note.render("zh") == SENTENCE


def test_excluded_floods_are_preserved_verbatim(format_1_samples, edit_json):
    edit_json(format_1_samples / "scheme" / "scheme.json", {"floods_passed_over": [SENTENCE]})
    assert floodfan.load(format_1_samples / "scheme").trial.floods.excluded_floods == (Message.from_text(SENTENCE),)


def test_earlier_period_of_rules_is_parsed_from_text(format_1_samples, edit_json):
    changes = {
        "earlier_span": "1991-01-01 08:00 to 1991-12-31 08:00",
        "earlier_form": "model",
        "earlier_count": 1,
        "alike": [[1, 1]],
        "inputs_gained": [],
        "inputs_lost": [],
        "class_changed": 0.1,
        "unseen_cases": 0,
        "unseen_crps": None,
        "unseen_persistence_crps": None,
    }
    edit_json(format_1_samples / "rules" / "rules.json", {"changes": changes})
    period = floodfan.load(format_1_samples / "rules").changes.earlier_period
    assert period == (pd.Timestamp("1991-01-01 08:00"), pd.Timestamp("1991-12-31 08:00"))


@pytest.mark.parametrize(
    ("width", "has_reaches", "with_snow"), [(15, False, False), (17, True, False), (23, False, True), (25, True, True)]
)
def test_parameter_names_are_derived_from_width(width, has_reaches, with_snow):
    metadata = {"record": {"reading_notes": []}, "posterior": {}, "floods_passed_over": []}
    arrays = {"sets": np.zeros((1, width)), "companion": np.zeros((1, width - 1))}
    names = format_1.migrate_scheme(metadata, arrays)["parameter_names"]
    network = RiverNetwork(subbasin_reaches=(int(has_reaches),))
    assert tuple(names["sets"]) == list_parameter_names(network, with_snow=with_snow)
    assert tuple(names["companion"]) == list_parameter_names(
        network, with_snow=with_snow, runoff_model=AuxiliaryRunoffModel
    )


def test_area_mismatch_names_key_and_both_values(format_1_samples, edit_json):
    edit_json(format_1_samples / "scheme" / "scheme.json", {"record.area_km2": 30.0})
    with raises_input_error("storage.number_mismatch", key="record.area_km2", value=30, expected=300):
        floodfan.load(format_1_samples / "scheme")


@pytest.mark.parametrize(
    ("key", "transform", "code"),
    [
        ("companion", lambda values: values * np.nan, "storage.invalid_value"),
        ("companion", lambda values: values[:, 1:], "storage.invalid_value"),
        ("companion", lambda values: values[:, :14], "storage.key_mismatch"),  # without the members' snow
        ("record.flow_m3s", lambda values: values[1:], "storage.row_count_mismatch"),
    ],
)
def test_invalid_array_is_refused(format_1_samples, edit_array, key, transform, code):
    edit_array(format_1_samples / "scheme" / "scheme.npz", key, transform)
    with raises_input_error(code, key=key):
        floodfan.load(format_1_samples / "scheme")


@pytest.mark.parametrize(
    ("key", "transform", "code"),
    [
        ("trace.course", lambda values: 2 * values, "storage.number_mismatch"),
        ("trace.xinanjiang", lambda values: values[:, 1:], "storage.river_network_mismatch"),
    ],
)
def test_stored_checkpoints_are_cross_checked(format_1_samples, edit_array, key, transform, code):
    edit_array(format_1_samples / "scheme" / "scheme.npz", key, transform)
    with raises_input_error(code):
        floodfan.load(format_1_samples / "scheme")


def test_cross_checks_tolerate_rounding_differences(format_1_samples, edit_array):
    for key in ("trace.course", "trace.xinanjiang", "sets"):
        edit_array(format_1_samples / "scheme" / "scheme.npz", key, lambda values: values * (1 + 1e-10))
    assert floodfan.load(format_1_samples / "scheme").record.area_km2 == 300


@pytest.mark.parametrize(("draw_count", "expected_sum"), format_1._REFERENCE_INDEX_SUMS.items())
def test_numpy_still_draws_same_member_indices(draw_count, expected_sum):
    assert format_1._draw_member_indices(draw_count, seed=1).sum() == expected_sum
