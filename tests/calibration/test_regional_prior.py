from dataclasses import replace

import numpy as np
import pytest
from known_basins import AREA_KM2, generate_known_table
from scipy import stats

import floodfan
from floodfan.calibration.basin_attributes import ATTRIBUTE_NAMES, compute_attributes
from floodfan.calibration.priors import build_prior
from floodfan.calibration.regional_prior import (
    DONOR_CORRELATION,
    REGIONAL_MODEL_PATH,
    Moments,
    compute_regional_ranges,
    load_regional_model,
)
from floodfan.domain.settings import Attributes
from floodfan.hydrology.basin_model import are_within_bounds
from floodfan.hydrology.parameters import ParameterSets


@pytest.fixture(scope="module")
def daily_basin():
    return floodfan.read_basin(generate_known_table(days=1096, step_h=24, seed=1), area_km2=AREA_KM2)


def build_regional_prior(basin, structure="extended"):
    moments = load_regional_model().predict_moments(structure, compute_attributes(basin, Attributes()))
    return build_prior(moments.names, compute_regional_ranges(basin, structure), {}, moments)


def test_density_is_that_of_the_transformed_normal(daily_basin):
    prior = build_regional_prior(daily_basin)
    point = 0.7 * np.random.default_rng(1).standard_normal(len(prior.names))
    offsets = 1e-6 * np.eye(len(point))
    jacobian = (prior.from_normal(point + offsets) - prior.from_normal(point - offsets)) / 2e-6
    expected = stats.norm.logpdf(point).sum() - np.linalg.slogdet(jacobian).logabsdet
    assert prior.log_density(prior.from_normal(point[None]))[0] == pytest.approx(expected, abs=1e-4)


def test_to_normal_inverts_from_normal(daily_basin):
    prior = build_regional_prior(daily_basin)
    points = np.random.default_rng(1).standard_normal((20, len(prior.names)))
    assert prior.to_normal(prior.from_normal(points)) == pytest.approx(points, abs=1e-6)


@pytest.mark.parametrize("structure", ["textbook", "extended"])
@pytest.mark.parametrize(("area_km2", "step_h"), [(0.5, 1 / 6), (0.5, 24), (500_000, 1), (500_000, 24)])
def test_every_draw_is_a_valid_set(daily_basin, structure, area_km2, step_h):
    ranges = compute_regional_ranges(replace(daily_basin, area_km2=area_km2, step_h=step_h), structure)
    prior = build_prior(tuple(ranges), ranges, {})
    values = prior.from_normal(3 * np.random.default_rng(1).standard_normal((2000, len(ranges))))
    assert are_within_bounds(ParameterSets(prior.names, values)).all()


@pytest.mark.parametrize("donor_count", [1, 3])
def test_donors_condition_an_equicorrelated_normal(donor_count):
    anomalies = np.array([0.5, -0.1, 0.8])[:donor_count]
    covariance = 0.36 * (DONOR_CORRELATION + (1 - DONOR_CORRELATION) * np.eye(donor_count + 1))
    gain = np.linalg.solve(covariance[1:, 1:], covariance[1:, 0])
    moments = Moments(("K",), np.array([2.0]), covariance[:1, :1]).condition_on_donors([{"K": x} for x in anomalies])
    assert moments.mean[0] == pytest.approx(2 + gain @ anomalies)
    assert moments.covariance[0, 0] == pytest.approx(covariance[0, 0] - gain @ covariance[1:, 0])


def test_each_known_attribute_narrows_the_prior():
    model = load_regional_model()
    known_counts = range(1, len(ATTRIBUTE_NAMES) + 1)
    attributes = [
        np.where(np.arange(len(ATTRIBUTE_NAMES)) < count, model.attribute_mean, np.nan) for count in known_counts
    ]
    variances = [np.trace(model.predict_moments("extended", row).covariance) for row in attributes]
    assert (np.diff(variances) < 0).all()


def test_climate_is_independent_of_the_step(basin):
    daily = basin.table().set_index("time")[["rain_mm", "pet_mm"]].resample("D").sum()
    expected = compute_attributes(floodfan.read_basin(daily, area_km2=AREA_KM2), Attributes())
    assert compute_attributes(basin, Attributes()) == pytest.approx(expected, nan_ok=True)


def test_part_of_a_year_has_no_climate(daily_basin):
    attributes = compute_attributes(daily_basin.head(250), Attributes(slope_percent=9))
    assert np.array(ATTRIBUTE_NAMES)[~np.isnan(attributes)].tolist() == ["area", "slope_percent"]


def test_floods_alone_give_no_climate(daily_basin):
    rain_mm = np.where(np.arange(len(daily_basin)) % 23 < 10, daily_basin.rain_mm, np.nan)
    assert np.isnan(
        compute_attributes(replace(daily_basin, rain_mm=rain_mm, is_segmented=True), Attributes())[1:]
    ).all()


def test_small_basin_is_unfamiliar(daily_basin):
    attributes = compute_attributes(replace(daily_basin, area_km2=3), Attributes())
    assert "area" in load_regional_model().find_unfamiliar_attributes(attributes)


def test_shipped_model_has_these_attributes():
    with np.load(REGIONAL_MODEL_PATH) as arrays:
        assert tuple(arrays["attributes.names"]) == ATTRIBUTE_NAMES
