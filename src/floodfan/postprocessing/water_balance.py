"""The limit on the runoff that a stated rain adds to a member.

The rain, times the member's runoff limit, fills a store. What the error model adds to the flow is drawn from that
store, and at most a fixed fraction of it in one step. So if the store runs low, the hydrograph recedes exponentially.
"""

import numpy as np

from floodfan.hydrology.simd import kernel
from floodfan.postprocessing.members import MemberParts
from floodfan.simulation.profile import BasinProfile

MIN_LIMITED_RAIN_MM = 10
"""The limit holds once this much has fallen. Gauges can miss as much, and the limit needs a forecast of every step."""

# Gauges can underestimate a basin's rain, so the limit is lognormal over the members, and at most 1.36.
_MEDIAN_RUNOFF_LIMIT = 1.03
_RUNOFF_LIMIT_LOG_DEVIATION = 0.14
_RUNOFF_LIMIT_SCORES = 0, 2
_DRAIN_RATE_PER_UNIT = 2.5


def limit_runoff(parts: MemberParts, rain: np.ndarray, noise: np.ndarray, profile: BasinProfile) -> np.ndarray:
    """Return the (issue, step, member) flow, for the normalised (issue, step) `rain` and the (member,) `noise`."""
    limits = _MEDIAN_RUNOFF_LIMIT * np.exp(_RUNOFF_LIMIT_LOG_DEVIATION * noise.clip(*_RUNOFF_LIMIT_SCORES), dtype=float)
    is_limited = rain.cumsum(1) >= MIN_LIMITED_RAIN_MM * profile.rain_per_mm
    drain_fraction = -np.expm1(-_DRAIN_RATE_PER_UNIT / profile.unit_steps)
    return _draw_from_store(parts.without_rain, parts.with_rain, rain, is_limited, limits, drain_fraction)


@kernel
def _draw_from_store(
    without_rain: np.ndarray,
    with_rain: np.ndarray,
    rain: np.ndarray,
    is_limited: np.ndarray,
    limits: np.ndarray,
    drain_fraction: float,
) -> np.ndarray:
    issue_count, step_count, member_count = with_rain.shape
    flow = np.empty(with_rain.shape)
    for issue in range(issue_count):
        stores = np.zeros(member_count)
        for step in range(step_count):
            for member in range(member_count):
                store = stores[member] + limits[member] * rain[issue, step]
                base = np.float64(without_rain[issue, step, member])
                total = np.float64(with_rain[issue, step, member])
                if is_limited[issue, step]:
                    total = min(total, base + drain_fraction * max(store, 0.0))
                flow[issue, step, member] = total
                stores[member] = store - (total - base)
    return flow
