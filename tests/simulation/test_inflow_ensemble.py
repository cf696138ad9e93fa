"""An unknown upstream inflow, in synthetic basins."""

from dataclasses import replace

import numpy as np
import pytest
from pretrained_forecasters import build_case, build_storm, create_latest_engine, issue_members, replace_rows
from scipy.signal import lfilter

from floodfan.simulation.ensemble import ManualOverrides
from floodfan.simulation.inflow_ensemble import InflowModel

LEADS = np.arange(1, 17)
HELD = ManualOverrides(is_inflow_held=True)


@pytest.fixture(scope="module")
def case():
    """Its dam releases 2, 10 or 40 m³/s, chosen at random each day."""
    return build_case("routed")


@pytest.fixture(scope="module")
def engine(case):
    return case.forecaster.create_engine(case.basin)


@pytest.fixture(scope="module")
def unseen_rows(case):
    return np.arange(len(case.forecaster.record), len(case.basin) - LEADS[-1], 7)


@pytest.fixture(scope="module")
def river(case):
    """The basin, with the inflow of a linear reservoir that receives its rain two steps late."""
    inflow_m3s = 1 + lfilter([0, 0, 3], [1, -0.9], case.basin.rain_mm)
    return replace(case.basin, upstream_m3s=inflow_m3s[:, None])


def compute_coverage(members, outcomes):
    low, high = np.quantile(members, [0.05, 0.95], axis=-1)
    return ((low <= outcomes) & (outcomes <= high)).mean()


def test_intervals_hold_only_if_the_inflow_is_sampled(case, engine, unseen_rows):
    outcomes_m3s = case.basin.flow_m3s[unseen_rows[:, None] + LEADS]
    sampled_m3s = issue_members(engine, unseen_rows, LEADS)
    held_m3s = issue_members(engine, unseen_rows, LEADS, overrides=HELD)
    assert compute_coverage(sampled_m3s, outcomes_m3s) > 0.83
    assert compute_coverage(held_m3s, outcomes_m3s) < 0.7


def test_forecast_equals_hindcast_at_any_leads(case, engine, unseen_rows):
    latest_engine = create_latest_engine(case.forecaster, case.basin, unseen_rows[3])
    expected_m3s = issue_members(engine, unseen_rows[:6], [2, 5])[3]
    np.testing.assert_allclose(issue_members(latest_engine, unseen_rows[3], LEADS)[[1, 4]], expected_m3s, rtol=1e-5)


def test_stated_inflow_is_exact(case, engine, unseen_rows):
    row = unseen_rows[0]
    plan = ManualOverrides(np.full((len(LEADS), 1), case.basin.upstream_m3s[row]))
    held_m3s = issue_members(engine, row, LEADS, overrides=HELD)
    np.testing.assert_array_equal(issue_members(engine, row, LEADS, overrides=plan), held_m3s)


def test_inflow_follows_the_rain_as_in_the_record(case, river, unseen_rows):
    model = InflowModel(river.head(len(case.forecaster.record)), 0, seed=1)
    future_rows = unseen_rows[:, None] + LEADS
    members_m3s = model.draw_members(river, unseen_rows, river.rain_mm[future_rows, None], 256)
    outcomes_m3s = river.upstream_m3s[future_rows, 0]
    persistence_error_m3s = abs(river.upstream_m3s[unseen_rows] - outcomes_m3s).mean()
    assert abs(np.median(members_m3s, axis=-1) - outcomes_m3s).mean() < 0.3 * persistence_error_m3s
    assert 0.8 < compute_coverage(members_m3s, outcomes_m3s) < 0.97


def test_more_rain_never_lowers_a_member(river, unseen_rows):
    model = InflowModel(river, 0, seed=1)
    storms_mm = np.array([build_storm(total_mm, len(LEADS), 3).rain_mm[0] for total_mm in (0, 5, 50, 500)])
    members_m3s = model.draw_members(river, unseen_rows[[0] * 4], storms_mm[..., None], 64)
    assert (np.diff(members_m3s, axis=0) >= 0).all()
    rain_mm = np.r_[river.rain_mm[: unseen_rows[0] + 1], storms_mm[2]]
    expected_m3s = 1 + lfilter([0, 0, 3], [1, -0.9], rain_mm)[-len(LEADS) :]
    assert np.median(members_m3s[2].max(0)) == pytest.approx(expected_m3s.max(), rel=0.15)


@pytest.mark.parametrize("inflow_m3s", [0, np.nan])
def test_record_without_inflow_gives_no_model(case, inflow_m3s):
    assert not InflowModel(replace_rows(case.basin, slice(None), upstream_m3s=inflow_m3s), 0, seed=1).is_fitted
