import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from hypothesis import given
from hypothesis import strategies as st
from reservoir_samples import LEVELS_M, build_curve, build_reservoir

from floodfan.domain.release_policies import ReleasePlan
from floodfan.domain.reservoir import ReservoirConfig

CURVE = build_curve()
STORAGES_M3 = np.array(CURVE["storage_m3"])
WEIR = {"crest_m": 106, "width_m": 30, "coefficient": 1.8}
SUMMER = {"start": "06-01", "end": "09-30", "flood_limit_m": 105}


def replace_columns(**columns):
    return {"curve": CURVE | {name: np.asarray(values, float).tolist() for name, values in columns.items()}}


@given(st.floats(100, 130))
def test_level_survives_conversion_to_storage_also_above_the_curve(level_m):
    reservoir = build_reservoir()
    assert reservoir.storage_to_level(reservoir.level_to_storage(level_m)) == pytest.approx(level_m)


def test_curve_may_start_with_repeated_zeros():
    reservoir = build_reservoir(curve={"level_m": [90, 95, 100, 110], "storage_m3": [0, 0, 0, 1e7]})
    assert reservoir.level_to_storage([92, 100, 105]).tolist() == [0, 0, 5e6]
    assert reservoir.storage_to_level([[0, 5e6]]).tolist() == [[100, 105]]


def test_capacity_is_the_gates_plus_the_weir():
    reservoir = build_reservoir(has_capacity=False, spillway=WEIR, gated_capacity=50)
    storage_m3 = reservoir.level_to_storage([105, 107, 110])
    np.testing.assert_allclose(reservoir.compute_spill_m3s(storage_m3), [0, 54, 432], atol=0.1)
    np.testing.assert_allclose(reservoir.compute_capacity_m3s(storage_m3), [50, 104, 482], atol=0.1)


def test_short_capacity_table_narrows_the_tabulated_range():
    reservoir = build_reservoir(has_capacity=False, capacity={"level_m": [104, 108], "release_m3s": [100, 500]})
    assert reservoir.get_tabulated_range_m3() == tuple(reservoir.level_to_storage([104, 108]))
    np.testing.assert_allclose(
        reservoir.compute_capacity_m3s(reservoir.level_to_storage([102, 103.5, 109])), [0, 50, 600]
    )


def test_flood_limit_follows_seasons_that_include_both_ends_and_wrap_the_year():
    winter = {"start": "11月15日", "end": "0229", "flood_limit_m": 104}
    reservoir = build_reservoir(levels_m={"汛限水位": 107, "校核洪水位": 111}, seasons=[SUMMER, winter])
    times = pd.to_datetime(
        ["2021-05-31 23:59", "2021-06-01 00:00", "2021-09-30 23:59", "2021-01-05 00:00", "2021-03-01 00:00"]
    )
    levels_m = reservoir.storage_to_level(reservoir.compute_limit_m3("flood_limit", times))
    np.testing.assert_allclose(levels_m, [107, 105, 105, 104, 107])


def test_settings_survive_json():
    rules = [{"above": "汛限水位", "release_m3s": "敞泄"}]
    reservoir = build_reservoir(levels_m={"normal": 107}, seasons=[SUMMER], spillway=WEIR, rules=rules)
    assert ReservoirConfig.model_validate_json(reservoir.model_dump_json()) == reservoir


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        (replace_columns(storage_m3=np.where(LEVELS_M == 105, 1e6, STORAGES_M3)), "not_monotone"),
        (replace_columns(max_release_m3s=CURVE["max_release_m3s"][::-1]), "not_monotone"),
        (replace_columns(level_m=LEVELS_M.round()), "argument_not_increasing"),
        (replace_columns(storage_m3=STORAGES_M3.clip(max=2e7)), "storage_constant"),
        (replace_columns(storage_m3=STORAGES_M3[1:]), "lengths_differ"),
        (replace_columns(storage_m3=STORAGES_M3 / 1e4), "storage_unit_implausible"),
        (replace_columns(storage_m3=STORAGES_M3 / 1e6), "storage_unit_implausible"),
        (replace_columns(storage_m3=STORAGES_M3 / 1e8), "storage_unit_implausible"),
        (replace_columns(storage_m3=STORAGES_M3 / 1233.5), "drain_too_fast"),
        (replace_columns(level_m=LEVELS_M * 100), "level_unit_implausible"),
        (replace_columns(level_m=STORAGES_M3, storage_m3=LEVELS_M), "columns_swapped"),
        (replace_columns(level_m=LEVELS_M / 0.3048) | {"levels_m": {"design": 109}}, "level_off_curve"),
        ({"curve": None, "levels_m": {"design": 109}}, "level_without_curve"),
        ({"levels_m": {"design": 109, "check": 108}}, "limits_out_of_order"),
        ({"levels_m": {"design": 104}, "seasons": [SUMMER]}, "limits_out_of_order"),
        ({"levels_m": {"flood_limt": 104}}, "limit_names_invalid"),
        ({"levels_m": {"design": 109}, "storages_m3": {"design": 2e7}}, "limit_repeated"),
        ({"storages_m3": {"design": 2400}}, "limit_storage_implausible"),
        ({"seasons": [SUMMER, SUMMER | {"start": "09-30", "end": "10-31"}]}, "seasons_overlap"),
        ({"seasons": [SUMMER | {"end": "09-31"}]}, "month_day_invalid"),
        ({"spillway": WEIR | {"coefficient": 0.42}}, "weir_coefficient_invalid"),
        ({"spillway": {"crest_m": 106}}, "outlet_invalid"),
        ({"capacity": 100}, "capacity_repeated"),
        ({"has_capacity": False, "capacity": 50, "spillway": WEIR}, "spill_above_capacity"),
        ({"seasons": [SUMMER], "rules": [{"above": "flood_limit", "release_m3s": 5}]}, "rule_limit_missing"),
        ({"has_capacity": False, "rules": [{"release_m3s": "free"}]}, "capacity_required"),
    ],
)
def test_mistake_is_refused_by_its_cause(settings, code):
    with raises_input_error(f"reservoirs.{code}"):
        build_reservoir(**settings)


def test_step_means_of_a_plan_weight_its_periods():
    plan = ReleasePlan(np.array([-50.0, 25, 200]), np.array([80, 40, np.inf]))
    np.testing.assert_array_equal(plan.compute_step_means(np.array([0.0, 100, 200, 300]))[:, 0], [50, 40, np.nan])
