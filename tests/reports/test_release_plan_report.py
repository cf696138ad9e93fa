"""The recommended plan through `floodfan.route` and the command, for a synthetic reservoir and synthetic floods."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error
from reservoir_samples import build_curve, build_flood_m3s, build_reservoir

import floodfan
from floodfan.cli.terminal import discard_native_output
from floodfan.domain.release_limits import RecommendedRelease, ReleaseLimits
from floodfan.domain.release_policies import ReleasePlan
from floodfan.domain.reservoir_inflow import ReservoirInflow
from floodfan.forecasting.pool import forecast_pool
from floodfan.io.release_limits import parse_release_limits, parse_risk_percent
from floodfan.reports.pool_export import build_pool_document
from floodfan.reports.summaries.pool import summarize_pool

HOURS = np.arange(0, 73, 6)
TIMES = pd.Timestamp("2020-07-01") + pd.to_timedelta(HOURS, "h")
INFLOW = pd.DataFrame({"time": TIMES, "inflow_m3s": build_flood_m3s(HOURS)})
LEVELS_M = {"flood_limit": 105, "design": 109}
RESERVOIR = build_reservoir(5e6, levels_m=LEVELS_M)


def route_flood(**options):
    return floodfan.route(RESERVOIR, INFLOW, **{"level_m": 105, "release": "recommended", "max_level_m": 108} | options)


def plan_for_members(member_count, **limits):
    peaks_m3s = 700 * np.exp(0.25 * np.random.default_rng(1).standard_normal(member_count))
    inflow = ReservoirInflow("instants", TIMES, TIMES, build_flood_m3s(HOURS[:, None], peaks_m3s))
    initial_m3, max_m3 = RESERVOIR.level_to_storage([105, 108.5])
    policies = {"recommended": RecommendedRelease(ReleaseLimits(max_storage_m3=max_m3, **limits))}
    return forecast_pool(RESERVOIR, inflow, initial_m3, policies | {"100": ReleasePlan.hold(100)})


def test_the_saved_schedule_reproduces_the_plan_of_the_command(tmp_path, run_command):
    pd.DataFrame(build_curve(5e6)).to_csv(tmp_path / "curve.csv", index=False)
    INFLOW.to_csv(tmp_path / "inflow.csv", index=False)
    settings = 'name = "A"\ncurve = "curve.csv"\nlevels_m = { flood_limit = 105 }\n[planning]\nramp_m3s_per_h = 50\n'
    (tmp_path / "reservoir.toml").write_text(settings, "utf-8")
    paths = tmp_path / "reservoir.toml", tmp_path / "inflow.csv"
    options = "--level 105 --release recommended --release free --max-level 108 --current-release 20 --risk 10%"
    options += " --gate-changes 3 --gate-interval 12h --max-release 900 --end-level flood_limit"
    exit_code, *_ = run_command("route", *paths, *options.split(), "--out", tmp_path / "out")
    assert exit_code == 0
    document = json.loads((tmp_path / "out/routing.json").read_text("utf-8"))["recommendation"]
    expected = {"advice_only": True, "status": "met", "max_level_m": 108, "end_level_m": 105, "stated_risk": 0.1}
    expected |= {"ramp_m3s_per_h": 50, "max_gate_changes": 3, "min_gate_interval_h": 12, "max_release_m3s": 900}
    assert {name: document[name] for name in expected} == expected
    assert "planning.advice" in run_command.printed

    repeated = floodfan.route(*paths, level_m=105, release=tmp_path / "out/schedule.csv")
    assert repeated.table.level_m.tolist() == pytest.approx(pd.read_csv(tmp_path / "out/routing.csv").level_m.tolist())
    assert 107.99 < repeated.peak_level_m[1] <= 108


def test_users_plans_are_compared_against_the_same_limit():
    pool = plan_for_members(256)
    expected = [np.mean(scenario.peak_level_m > 108.5) for scenario in pool.scenarios]
    assert pool.comparison.chance_plan_limit.tolist() == expected
    assert expected[0] < 0.1 < expected[1]
    verdict = summarize_pool(pool)
    assert "planning.verified" in list_codes(verdict.detail_messages)
    assert verdict.scenario_table.render_rows()[2][6] == f"{expected[1]:.0%}"
    assert build_pool_document(pool)["recommendation"]["verified_risk"]["member_count"] == 128


@pytest.mark.parametrize(
    ("member_count", "risk", "code"), [(256, 0.01, "planning.risk_unresolved"), (10, 0.05, "planning.risk_unverified")]
)
def test_a_risk_that_the_members_cannot_resolve_is_cautioned(member_count, risk, code):
    assert code in list_codes(summarize_pool(plan_for_members(member_count, risk=risk)).caution_messages)


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ({"max_release_m3s": 100}, {"infeasible", "level_unavoidable", "restriction_max_release", "name_infeasible"}),
        ({"end_level_m": 101}, {"infeasible", "end_unreachable", "restriction_capacity"}),
        ({"level_m": 108.5}, {"already_above", "name_already_above"}),
    ],
)
def test_unmet_limits_lead_the_verdict_and_make_it_doubtful(options, codes):
    routing = route_flood(**options)
    assert {f"planning.{code}" for code in codes} <= set(list_codes([routing.verdict.headline_message]))
    assert "planning.name_met" not in list_codes([routing.verdict.headline_message])
    assert routing.status == "doubtful"


@pytest.mark.parametrize(("level_m", "expected"), [(103, True), (107.5, False)])
def test_a_first_release_above_the_capacity_is_called_fully_open(level_m, expected):
    routing = route_flood(level_m=level_m, max_level_m=109)
    assert ("planning.fully_open" in list_codes([routing.verdict.headline_message])) == expected


def test_a_failure_beside_the_users_own_plan_is_a_caution():
    routing = route_flood(release=["free", "推荐"], max_release_m3s=100)
    assert "planning.infeasible" in list_codes(routing.verdict.caution_messages)
    assert routing.status == "ok"


@pytest.mark.parametrize(
    ("options", "expected_m"),
    [
        ({}, 107),
        ({"max_level_m": "设计洪水位"}, 109),
        ({"max_level_m": "Flood-Limit"}, 105),
        ({"max_storage_m3": 0}, 100),
    ],
)
def test_options_replace_the_reservoirs_settings(options, expected_m):
    reservoir = build_reservoir(levels_m=LEVELS_M, planning={"max_level_m": 107, "risk_percent": 2})
    limits = parse_release_limits(reservoir, TIMES, options)
    assert (limits.max_storage_m3, limits.risk) == (reservoir.level_to_storage(expected_m), 0.02)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"max_level_m": None}, "planning.max_level_required"),
        ({"max_level_m": "check"}, "planning.limit_unknown"),
        ({"max_level_m": 354}, "reservoirs.level_off_curve"),
        ({"max_level_m": "nan"}, "reservoirs.level_off_curve"),
        ({"max_storage_m3": 5e7}, "planning.level_and_storage"),
        ({"end_storage_m3": 3000}, "planning.storage_implausible"),
        ({"risk_percent": 95}, "utils.invalid_setting"),
        ({"release": "free"}, "planning.options_unused"),
        ({"release": ["recommended", "recommended"]}, "planning.recommended_repeated"),
    ],
)
def test_invalid_limits_are_refused(options, code):
    with raises_input_error(code):
        route_flood(**options)


def test_a_risk_below_one_needs_its_percent_sign():
    assert [parse_risk_percent(text) for text in ("5", "0.5%", "１０％", "0")] == [5, 0.5, 10, 0]  # noqa: RUF001
    with raises_input_error("planning.risk_invalid"):
        parse_risk_percent("0.05")


def test_native_output_is_discarded_only_within_the_block(capfd):
    with discard_native_output():
        os.write(1, b"inside")
    os.write(1, b"after")
    assert capfd.readouterr().out == "after"
