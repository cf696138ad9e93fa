"""A forecast that skips the years which the models have forgotten, against one that runs them all."""

from dataclasses import replace

import numpy as np
import pytest
from pretrained_forecasters import (
    Layout,
    build_forecaster,
    build_storm,
    build_true_parameters,
    create_latest_engine,
    generate_basin,
    issue_members,
    replace_rows,
)

from floodfan.assimilation.forgetting import find_cold_start_row
from floodfan.hydrology.parameters import ParameterSets

LAYOUT = Layout(24, 16 * 365, has_snow=True)
FITTED_DAY_COUNT = 730
ISSUE_ROW = LAYOUT.day_count - 100
LEADS = 1, 3, 10


@pytest.fixture(scope="module")
def basin():
    return generate_basin(LAYOUT)


def build_checkpointed_forecaster(basin, groundwater_days=30):
    parameters = build_true_parameters(LAYOUT)
    values = dict(zip(parameters.xinanjiang.names, parameters.xinanjiang.values[0], strict=True))
    xinanjiang = ParameterSets.from_mapping(values | {"CG": np.exp(-1 / groundwater_days)})
    return build_forecaster(basin.head(FITTED_DAY_COUNT), parameters._replace(xinanjiang=xinanjiang)).with_checkpoints()


def create_engines(forecaster, basin, row=ISSUE_ROW):
    """Return the engine that may skip years, and the one that does not."""
    return [create_latest_engine(forecaster, basin, row, skips_forgotten_years=skips) for skips in (True, False)]


@pytest.mark.parametrize(("groundwater_days", "expected_years"), [(30, 4), (200, 6)])
@pytest.mark.parametrize("future", ["unknown", build_storm(80, max(LEADS))])
def test_forecast_without_forgotten_years_equals_whole_run(basin, groundwater_days, expected_years, future):
    engines = create_engines(build_checkpointed_forecaster(basin, groundwater_days), basin)
    assert engines[0].simulated_step_count == 365 * expected_years + 1
    members, expected = (issue_members(engine, ISSUE_ROW, LEADS, future) for engine in engines)
    np.testing.assert_allclose(members, expected, atol=1e-4 * expected.max())


def test_slow_groundwater_keeps_every_year(basin):
    engine, whole = create_engines(build_checkpointed_forecaster(basin, groundwater_days=1000), basin)
    assert engine.simulated_step_count == whole.simulated_step_count


def test_snow_that_never_melts_keeps_every_year(basin):
    frozen = replace(basin, temp_c=basin.temp_c - 40)
    engine, whole = create_engines(build_checkpointed_forecaster(frozen), frozen)
    assert engine.simulated_step_count == whole.simulated_step_count


def test_soil_that_neither_fills_nor_dries_keeps_every_year(basin):
    later = replace_rows(basin, slice(FITTED_DAY_COUNT, None), rain_mm=0.0, pet_mm=0.0)
    forecaster = build_checkpointed_forecaster(basin)
    parameters = forecaster.member_parameters
    models = parameters.list_models()[:1]  # Xin'anjiang, whose soil has no seepage
    arguments = models, forecaster.build_forcing, forecaster.profile.monthly_rain_mm, range(ISSUE_ROW)
    assert find_cold_start_row(basin, *arguments) is not None
    assert find_cold_start_row(later, *arguments) is None


def test_checkpoint_under_six_years_old_is_used(basin):
    engine, whole = create_engines(build_checkpointed_forecaster(basin), basin, FITTED_DAY_COUNT + 5 * 365)
    assert engine.simulated_step_count == whole.simulated_step_count


def test_next_forecast_resumes_from_run_without_forgotten_years(basin):
    faulty = replace_rows(basin, slice(ISSUE_ROW - 1500, ISSUE_ROW - 1400), rain_mm=np.nan, pet_mm=np.nan)
    forecaster = build_checkpointed_forecaster(faulty)
    engine, _ = create_engines(forecaster, faulty)
    row = ISSUE_ROW + 20
    resumed = create_latest_engine(forecaster, faulty, row, checkpoints=engine.build_checkpoints())
    expected = issue_members(create_latest_engine(forecaster, faulty, row), row, LEADS)
    assert engine.simulated_step_count == 365 * 4 + 1
    assert resumed.simulated_step_count < 30
    np.testing.assert_allclose(issue_members(resumed, row, LEADS), expected, atol=1e-4 * expected.max())
