from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error

import floodfan
from floodfan.storage.migration import read_scheme
from floodfan.storage.schemes import write_scheme
from floodfan.utils.messages import Message

SCHEME_EDITS = {
    "area": {"record.area_km2": 30.0},
    "area in both keys": {"record.area_km2": 301.0, "record.description.area_km2": 301.0},
    "configured area": {"record.description.area_km2": 30.0},
    "step": {"record.step_h": 12.0},
    "step and times": {"record.step_h": 12.0, "record.times": ["2001-01-01T00:00:00", "2002-02-04T12:00:00"]},
    "times": {"record.times": ["2001-01-02T00:00:00", "2003-03-12T00:00:00"]},
    "gauges": {"record.gauges": ["A"]},
    "inflows": {"record.inflows": ["dam"]},
    "sub-basins": {"record.description.subbasins": [{"name": "all", "area_km2": 300.0, "weights": {"A": 1.0}}]},
    "seed": {"seed": 2},
    "fixed value": {"posterior.fixed.DDF": 5.0},
    "fixed setting": {"settings.fixed.DDF": 5.0},
    "vary": {"settings.vary": ["K"]},
    "prior range": {"priors.K": [1.5, 1.8, "VALUE"]},
    "added prior": {"settings.priors.K": {"distribution": "uniform", "low": 0.2, "high": 1.8}},
    "likelihood": {"settings.likelihood": "floods_integrated"},
    "chains": {"settings.sampler.chains": 8},
    "method": {"posterior.method": "am"},
    "holdout score": {"trial.simulation_nse": 0.98},
    "holdout period": {"trial.first_row": 500},
}


def test_loaded_scheme_equals_saved_scheme(scheme, scheme_directory, basin, rising_time):
    loaded = floodfan.load(scheme_directory)
    pd.testing.assert_frame_equal(
        loaded.forecast(basin, at=rising_time).members, scheme.forecast(basin, at=rising_time).members, check_exact=True
    )
    draws = scheme.posterior.draws[:, 0]
    np.testing.assert_array_equal(loaded.posterior.log_density(draws), scheme.posterior.log_density(draws))
    assert loaded.verdict == scheme.verdict
    assert loaded.settings == scheme.settings


def test_saving_loaded_scheme_reproduces_every_file(scheme_directory, tmp_path):
    floodfan.load(scheme_directory).save(tmp_path)
    for path in scheme_directory.iterdir():
        assert (tmp_path / path.name).read_bytes() == path.read_bytes(), path.name


def test_posterior_csv_holds_every_draw(scheme, scheme_directory):
    draws = pd.read_csv(scheme_directory / "posterior.csv", index_col=["chain", "draw"])
    assert tuple(draws.columns) == scheme.posterior.names
    np.testing.assert_allclose(draws.loc[3], scheme.posterior.draws[3], rtol=1e-9)


def test_notes_are_stored_as_messages(stored_scheme, tmp_path):
    notes = (
        Message("operations.observations_corrected", change=2, count=3),
        Message("operations.time_between_days", time=date(2003, 1, 2), variable=Message("storage.scheme")),
    )
    forecaster = replace(stored_scheme.forecaster, record=replace(stored_scheme.record, input_notes=notes))
    holdout = replace(stored_scheme.trial, floods=replace(stored_scheme.trial.floods, excluded_floods=notes[:1]))
    write_scheme(replace(stored_scheme, forecaster=forecaster, trial=holdout), tmp_path)
    loaded = read_scheme(tmp_path)
    assert loaded.record.input_notes == notes
    assert loaded.trial.floods.excluded_floods == notes[:1]


def test_parameter_columns_are_identified_by_name(stored_scheme, tmp_path):
    members = stored_scheme.forecaster.member_parameters
    reversed_sets = replace(
        members.xinanjiang, names=members.xinanjiang.names[::-1], values=members.xinanjiang.values[:, ::-1]
    )
    forecaster = replace(stored_scheme.forecaster, member_parameters=members._replace(xinanjiang=reversed_sets))
    write_scheme(replace(stored_scheme, forecaster=forecaster), tmp_path)
    loaded_sets = read_scheme(tmp_path).forecaster.member_parameters.xinanjiang
    np.testing.assert_array_equal(loaded_sets.get_column("SM"), members.xinanjiang.get_column("SM"))


@pytest.mark.parametrize("edits", SCHEME_EDITS.values(), ids=SCHEME_EDITS)
def test_edited_metadata_are_refused(samples, edit_json, edits):
    edit_json(samples / "scheme" / "scheme.json", edits)
    with raises_input_error(("storage.inconsistent", "storage.corrupt")):
        floodfan.load(samples / "scheme")
