"""The CPU time and the peak of a recommended plan, against differential evolution, and its risk on fresh members.

The reservoir and the floods are synthetic.
"""

import time
from dataclasses import replace

import numpy as np
from scipy.optimize import differential_evolution

from floodfan.domain.release_limits import DownstreamPoint, ReleaseLimits
from floodfan.domain.release_policies import ReleasePlan
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.forecasting.release_plan import recommend_release
from floodfan.simulation.reservoir import route_reservoir

MEMBER_COUNT = 256
STEP_COUNT = 240
TIMES_S = 3600.0 * np.arange(STEP_COUNT + 1)
REPEAT_COUNT = 5
RISK_TRIAL_COUNT = 16
FRESH_MEMBER_COUNT = 4000
INITIAL_LEVEL_M = 108
PENALTY_M3S_PER_M = 10_000


def build_reservoir():
    """Return a reservoir with 96 million m³ between its flood limit and 112 m, whose outlets act as a weir."""
    level_m = np.linspace(100, 116, 33)
    curve = {
        "level_m": level_m.tolist(),
        "storage_m3": (1.5e7 * (level_m - 100) * (1 + 0.03 * (level_m - 100))).tolist(),
        "max_release_m3s": (45 * (level_m - 101).clip(0) ** 1.5).tolist(),
    }
    return ReservoirConfig(
        name="Synthetic", curve=curve, levels_m={"dead": 102, "flood_limit": 108}, min_release_m3s=20
    )


def draw_floods_m3s(rng, member_count, hours):
    """Return the (hour, member) inflow and flow of a tributary: two waves of uncertain size and time."""

    def shape_wave(peak_h):
        ratio = hours[:, None] / peak_h
        return (ratio * np.exp(1 - ratio)) ** 8

    sizes = np.exp(0.3 * rng.standard_normal((3, member_count)))
    peak_h = hours[-1] * rng.uniform(0.2, 0.3, member_count)
    inflow_m3s = 60 + 700 * sizes[0] * shape_wave(peak_h) + 120 * sizes[1] ** 3 * shape_wave(2.8 * peak_h)
    return inflow_m3s, 40 + 600 * np.sqrt(sizes[0] * sizes[2]) * shape_wave(0.8 * peak_h)


def build_case(seed, member_count=MEMBER_COUNT):
    """Return the (step, member) inflow, and a point 6 to 14 hours downstream."""
    inflow_m3s, other_m3s = draw_floods_m3s(np.random.default_rng(seed), member_count, np.arange(STEP_COUNT) + 0.5)
    return inflow_m3s, DownstreamPoint(np.r_[np.zeros(5), np.bartlett(11) / 5], other_m3s)


def measure_cpu_time(function, *arguments):
    start_s = time.process_time()
    result = function(*arguments)
    return result, time.process_time() - start_s


def main():
    reservoir = build_reservoir()
    initial_m3, max_m3 = reservoir.level_to_storage([INITIAL_LEVEL_M, 112])
    limits = ReleaseLimits(max_storage_m3=max_m3, current_release_m3s=60, ramp_m3s_per_h=50, min_gate_interval_h=6)

    def recommend(inflow_m3s, downstream, limits=limits):
        return recommend_release(
            reservoir, inflow_m3s, TIMES_S, initial_m3, limits, inflow_kind="means", downstream=downstream
        )

    def route(inflow_m3s, plan):
        return route_reservoir(reservoir, inflow_m3s, TIMES_S, initial_m3, plan, inflow_kind="means")

    def compute_peak_m3s(routed, downstream, members):
        if downstream is None:
            return routed.peak_release_m3s.max()
        arrived_m3s = np.apply_along_axis(np.convolve, 0, routed.mean_release_m3s, downstream.kernel)[:STEP_COUNT]
        return (arrived_m3s + downstream.other_flow_m3s[:, members]).max(axis=0).mean()

    def evolve(inflow_m3s, downstream, members):
        """Search the times and releases of as many gate changes, for the same members, risk and end level."""
        count = limits.max_gate_change_count
        allowed_count = int(limits.risk * (members.sum() + 1)) - 1

        def compute_cost(values):
            release_m3s = np.full(STEP_COUNT, float(limits.current_release_m3s))
            for step, target_m3s in sorted(zip(values[:count].astype(int), values[count:], strict=True)):
                reach_m3s = limits.ramp_m3s_per_h * np.arange(1, STEP_COUNT - step + 1)
                previous_m3s = release_m3s[step - 1] if step else limits.current_release_m3s
                release_m3s[step:] = np.clip(target_m3s, previous_m3s - reach_m3s, previous_m3s + reach_m3s)
            routed = route(inflow_m3s[:, members], ReleasePlan(TIMES_S[:-1], release_m3s))
            excess_m = max(np.sort(routed.peak_level_m)[-1 - allowed_count] - 112, 0)
            excess_m += max(np.median(routed.level_m[-1]) - INITIAL_LEVEL_M, 0)
            return compute_peak_m3s(routed, downstream, members) + PENALTY_M3S_PER_M * excess_m

        bounds = [(0, STEP_COUNT - 1)] * count + [(reservoir.min_release_m3s, 1200)] * count
        return differential_evolution(compute_cost, bounds, rng=1, polish=False, maxiter=100).fun

    inflow_m3s, point = build_case(0)
    recommend(inflow_m3s[:, :2], None)  # compiles
    print(f"{MEMBER_COUNT} members × {STEP_COUNT} steps, CPU time")
    for name, downstream in ("release", None), ("downstream point", point):
        cases = [build_case(seed) for seed in range(REPEAT_COUNT)]
        results = [measure_cpu_time(recommend, inflow, downstream and own_point) for inflow, own_point in cases]
        recommendation, plan_s = results[0]
        members = ~recommendation.verification_mask
        peak_m3s = compute_peak_m3s(route(inflow_m3s[:, members], recommendation.plan), downstream, members)
        peer_m3s, peer_s = measure_cpu_time(evolve, inflow_m3s, downstream, members)
        print(
            f"{name}: {plan_s:.2f} s (at most {max(seconds for _, seconds in results):.2f} s in {REPEAT_COUNT} floods),"
            f" peak {peak_m3s:.1f} m³/s; differential evolution {peer_s:.1f} s, peak {peer_m3s:.1f} m³/s; "
            f"{peer_s / plan_s:.0f} times as fast"
        )

    print(f"Risk on {FRESH_MEMBER_COUNT} fresh members, over {RISK_TRIAL_COUNT} forecasts: mean (lowest to highest)")
    fresh_m3s, _ = build_case(1000, FRESH_MEMBER_COUNT)
    for risk in 0.02, 0.05, 0.2:
        for name, has_point in ("release", False), ("downstream point", True):
            risks = []
            for seed in range(RISK_TRIAL_COUNT):
                inflow_m3s, point = build_case(seed)
                # A high end storage leaves the risk as the limit that binds.
                own_limits = replace(limits, risk=risk, end_storage_m3=max_m3)
                plan = recommend(inflow_m3s, point if has_point else None, own_limits).plan
                risks.append(np.mean(route(fresh_m3s, plan).peak_storage_m3 > max_m3))
            print(f"stated {risk:.0%}, {name}: {np.mean(risks):.1%} ({min(risks):.1%} to {max(risks):.1%})", flush=True)


if __name__ == "__main__":
    main()
