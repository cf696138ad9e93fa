import numpy as np
import pandas as pd
import pytest

import floodfan
from floodfan.io.records import read_level_record
from floodfan.level_rules.features import impute_missing


def test_level_record_normalizes_text_minus_signs_and_column_order():
    columns = {"temp_c": ["−9", "2", "-999"], "gate": ["Open", " \uff4fpen", "n/a"], "rain_mm": 0, "level_m": 3}
    series = read_level_record(pd.DataFrame(columns, pd.date_range("2020", periods=3)), target=None, name=None).series
    assert list(series) == ["level_m", "rain_mm", "temp_c", "gate"]
    assert list(series.gate) == ["open", "open", ""]
    np.testing.assert_array_equal(series.temp_c, [-9, 2, np.nan])


def test_soil_moisture_feature_is_mean_relative_tension_water(scheme):
    member_sets = scheme.forecaster.member_parameters.xinanjiang
    parameters = pd.DataFrame(member_sets.values, columns=member_sets.names)
    _, state = floodfan.simulate(scheme.record, parameters, return_state=True)
    expected = (state.water_mm[:3].sum(axis=0) / (parameters.UM + parameters.LM + parameters.DM)).mean()
    open_loop = scheme.forecaster.create_engine(scheme.record).open_loop
    assert open_loop.simulate_relative_soil_moisture()[-1] == pytest.approx(expected, abs=0.005)


def test_imputation_follows_known_features_beyond_range_of_donors():
    rng = np.random.default_rng(1)
    known_values = rng.normal(size=3000)
    donors = np.column_stack([known_values, 2 * known_values + rng.normal(size=3000)])
    imputed = impute_missing(np.array([[0.5, np.nan], [9, np.nan]]), donors, 200)[..., 1]
    assert imputed.mean(axis=1) == pytest.approx([1, 18], abs=0.5)
    assert imputed.std(axis=1) == pytest.approx([1, 1], abs=0.15)
