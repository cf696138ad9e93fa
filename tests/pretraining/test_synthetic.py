import numpy as np
import pytest
from pretrained_forecasters import build_case

from floodfan.pretraining.pool import PoolBasin
from floodfan.pretraining.synthetic import build_synthetic_basin


@pytest.fixture(scope="module")
def source():
    return PoolBasin(build_case("daily").basin.head(400), "02")


@pytest.fixture(scope="module", params=[1 / 6, 6.0])
def record(request, source):
    return build_synthetic_basin(source, request.param, np.random.default_rng(1)).record


def test_daily_rain_is_one_multiple_of_source_rain(source, record):
    daily_mm = record.rain_mm.reshape(len(source.record), -1).sum(1)
    factor = daily_mm.sum() / source.record.rain_mm.sum()
    np.testing.assert_allclose(daily_mm, factor * source.record.rain_mm, atol=0.3)


def test_daily_evaporation_is_that_of_source(source, record):
    np.testing.assert_allclose(record.pet_mm.reshape(len(source.record), -1).sum(1), source.record.pet_mm)


def test_runoff_ratio_is_plausible(record):
    assert 0.2 < record.flow_m3s.sum() / record.m3s_per_mm / record.rain_mm.sum() < 1.1


def test_same_seed_gives_same_flow(source):
    first, second = (build_synthetic_basin(source, 6.0, np.random.default_rng(2)).record for _ in range(2))
    np.testing.assert_array_equal(first.flow_m3s, second.flow_m3s)
