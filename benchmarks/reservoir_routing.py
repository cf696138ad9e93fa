"""The processor time and the error of level-pool routing against SciPy's `solve_ivp`, on synthetic floods."""

import time
import timeit
from functools import partial

import numpy as np
from scipy.integrate import solve_ivp

from floodfan.domain.release_policies import FreeRelease, ReleasePlan, RuleRelease
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.simulation.reservoir import route_reservoir

MEMBER_COUNT = 256
STEP_COUNT = 240
TIMES_S = 3600.0 * np.arange(STEP_COUNT + 1)
INITIAL_LEVEL_M = 101.5
REPEAT_COUNT = 21
SOLO_MEMBER_COUNT = 4  # solved one at a time, and scaled to all members
TOLERANCE_M = 0.001  # the peer may be this far from the reference
RELATIVE_TOLERANCES = 10.0 ** -np.arange(3, 10)


def build_reservoir(surface_m2):
    level_m = np.linspace(100, 112, 49)
    curve = {
        "level_m": level_m.tolist(),
        "storage_m3": (surface_m2 * (level_m - 100) * (1 + 0.04 * (level_m - 100))).tolist(),
        "max_release_m3s": (65 * (level_m - 102).clip(0) ** 1.5).tolist(),
    }
    rules = [{"above_m": 103, "release_m3s": 200}, {"above_m": 106, "release_m3s": "free"}]
    return ReservoirConfig.model_validate({"name": "Synthetic", "curve": curve, "rules": rules})


def generate_inflow_m3s():
    """Return two floods in each member, with 5% noise at every step."""
    rng = np.random.default_rng(1)
    inflow_m3s = np.full((STEP_COUNT + 1, MEMBER_COUNT), 20.0)
    for start_h in (0, 110):
        phase = (TIMES_S[:, None] / 3600 - start_h).clip(0) / rng.uniform(14, 40, MEMBER_COUNT)
        inflow_m3s += rng.uniform(300, 1100, MEMBER_COUNT) * (phase * np.exp(1 - phase)) ** 4
    return inflow_m3s * rng.lognormal(0, 0.05, inflow_m3s.shape)


def solve_levels_m(reservoir, inflow_m3s, **options):
    """Return the levels under a free release by `solve_ivp`, with all columns of `inflow_m3s` as one system."""
    storages_m3 = np.array(reservoir.curve.storage_m3)
    releases_m3s = np.array(reservoir.curve.max_release_m3s)
    changes_m3s = np.diff(inflow_m3s, axis=0)

    def compute_net_inflow(time_s, storage_m3):
        step = min(int(time_s / 3600), STEP_COUNT - 1)
        flow_m3s = inflow_m3s[step] + changes_m3s[step] * (time_s / 3600 - step)
        return flow_m3s - np.interp(storage_m3, storages_m3, releases_m3s)

    initial_m3 = np.full(inflow_m3s.shape[1], reservoir.level_to_storage(INITIAL_LEVEL_M))
    solution = solve_ivp(compute_net_inflow, TIMES_S[[0, -1]], initial_m3, t_eval=TIMES_S, **options)
    return reservoir.storage_to_level(solution.y.T)


def time_peer_s(reservoir, inflow_m3s, expected_m, groups, **options):
    """Return the time for all members, and the error, at the loosest tolerance that is within `TOLERANCE_M`."""
    for tolerance in RELATIVE_TOLERANCES:
        start_s = time.process_time()
        levels_m = np.hstack(
            [solve_levels_m(reservoir, inflow_m3s[:, group], rtol=tolerance, **options) for group in groups]
        )
        elapsed_s = (time.process_time() - start_s) * MEMBER_COUNT / levels_m.shape[1]
        error_m = np.abs(levels_m - expected_m[:, : levels_m.shape[1]]).max()
        if error_m <= TOLERANCE_M:
            break
    return elapsed_s, error_m


if __name__ == "__main__":
    inflow_m3s = generate_inflow_m3s()
    policies = {
        "free": FreeRelease(),
        "plan": ReleasePlan(np.array([0, 24, 72]) * 3600.0, np.array([100.0, 600, 300])),
        "rules": RuleRelease(),
    }
    solo_groups = [[member] for member in range(SOLO_MEMBER_COUNT)]
    for surface_m2 in (2e7, 3e5):
        reservoir = build_reservoir(surface_m2)
        initial_m3 = reservoir.level_to_storage(INITIAL_LEVEL_M)
        route = partial(
            route_reservoir, reservoir, inflow_m3s, TIMES_S, initial_m3, inflow_kind="instants", start="2020-07-01"
        )
        reference_m = solve_levels_m(reservoir, inflow_m3s, rtol=1e-10, max_step=300)
        error_m = np.abs(route(FreeRelease()).level_m - reference_m).max()
        print(f"{surface_m2 / 1e6:g} km² pool, {MEMBER_COUNT} members, {STEP_COUNT} steps: error {error_m:.1e} m")
        times_s = {
            name: np.median(
                timeit.repeat(partial(route, policy), timer=time.process_time, number=1, repeat=REPEAT_COUNT)
            )
            for name, policy in policies.items()
        }
        print("  " + ", ".join(f"{name} {elapsed_s * 1000:.1f} ms" for name, elapsed_s in times_s.items()))
        peers = {
            "RK45, each member": (solo_groups, {}),
            "LSODA, each member": (solo_groups, {"method": "LSODA"}),
            "RK45, all members as one system": ([slice(None)], {}),
        }
        for name, (groups, options) in peers.items():
            peer_s, peer_error_m = time_peer_s(reservoir, inflow_m3s, reference_m, groups, **options)
            print(
                f"  {name}: {peer_s:.2f} s with an error of {peer_error_m:.1e} m, ratio {peer_s / times_s['free']:.0f}"
            )
