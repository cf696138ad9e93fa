"""The reach between two stations: a lag and then Muskingum segments, for each layer of the flow.

A layer's routing is linear, so it is a convolution with a kernel that sums to 1. The equations are in
docs/methods/river_systems.md.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from floodfan.hydrology.routing import ReachParameters, compute_muskingum_weights

MAX_KERNEL_DAYS = 60
_KERNEL_TOLERANCE = 1e-5  # the fraction of a pulse that is still in the reach where a kernel is truncated
_KERNEL_TRAVEL_TIMES = 14  # after that many, even one segment with XE = 0 holds less than the tolerance


class ReachLayer(NamedTuple):
    """The routing of the flow from `above_m3s` up to the next layer. A flood plain delays only the upper layer."""

    above_m3s: float
    lag_h: float
    KE: float  # of each segment, in hours
    XE: float
    segment_count: int

    @property
    def travel_time_h(self) -> float:
        """The mean delay."""
        return self.lag_h + self.KE * self.segment_count


class Reach(NamedTuple):
    """`loss_fraction` of the flow never reaches the lower gauge: a withdrawal, seepage, or a difference of ratings."""

    layers: tuple[ReachLayer, ...]  # in ascending order of `above_m3s`, from 0
    loss_fraction: float = 0.0

    def compute_kernels(self, step_h: float) -> list[np.ndarray]:
        """Return each layer's response to a unit pulse, from the step of the pulse on."""
        return [(1 - self.loss_fraction) * compute_kernel(layer, step_h) for layer in self.layers]

    def select_kernel(self, flow_m3s: float, step_h: float) -> np.ndarray:
        """Return the response to a small change in `flow_m3s`."""
        return self.compute_kernels(step_h)[sum(layer.above_m3s <= flow_m3s for layer in self.layers[1:])]

    def split_layers(self, flow_m3s: np.ndarray) -> list[np.ndarray]:
        """Return the part of `flow_m3s`, of any shape, that is in each layer."""
        bounds_m3s = pairwise([*(layer.above_m3s for layer in self.layers), np.inf])
        return [np.clip(flow_m3s - low_m3s, 0, high_m3s - low_m3s) for low_m3s, high_m3s in bounds_m3s]

    def route_series(self, flow_m3s: np.ndarray, step_h: float) -> np.ndarray:
        """Return the outflow for the (step,) inflow `flow_m3s`, which was steady before its first step."""
        pairs = zip(self.split_layers(flow_m3s), self.compute_kernels(step_h), strict=True)
        outflows_m3s = [np.convolve(np.pad(layer, (len(k) - 1, 0), "edge"), k, "valid") for layer, k in pairs]
        return np.sum(outflows_m3s, axis=0)

    def route_past(self, past_m3s: np.ndarray, step_count: int, step_h: float) -> np.ndarray:
        """Return the (issue, step) outflow after each issue of the water that is in the reach then.

        `past_m3s` is (issue, age): the inflow of the issue's own step, and of those before it.
        """
        delays = np.arange(past_m3s.shape[1])[:, None] + np.arange(1, step_count + 1)
        pairs = zip(self.split_layers(past_m3s), self.compute_kernels(step_h), strict=True)
        return np.sum([layer @ _select_weights(kernel, delays) for layer, kernel in pairs], axis=0)

    def route_future(self, future_m3s: np.ndarray, step_h: float) -> np.ndarray:
        """Return the outflow of an empty reach for the (..., step, member) inflow `future_m3s`."""
        pairs = zip(self.split_layers(future_m3s), self.compute_kernels(step_h), strict=True)
        outflows_m3s = [convolve_steps(kernel, layer) for layer, kernel in pairs]
        return sum(outflows_m3s[1:], outflows_m3s[0])


@lru_cache(maxsize=4096)
def compute_kernel(layer: ReachLayer, step_h: float) -> np.ndarray:
    """Return the response of `layer` to a unit pulse. It is never negative, and sums to 1. Do not modify it."""
    max_h = min(layer.lag_h + _KERNEL_TRAVEL_TIMES * layer.KE * layer.segment_count, 24 * MAX_KERNEL_DAYS)
    steps = np.arange(int(max_h / step_h) + layer.segment_count + 2)
    kernel = np.maximum(1 - abs(steps - layer.lag_h / step_h), 0)  # linear between whole steps
    C0, C1, C2 = compute_muskingum_weights(ReachParameters(np.array(layer.KE), np.array(layer.XE)), step_h)
    segment_kernel = np.r_[C0, max(C1 + C0 * C2, 0) * C2 ** steps[:-1]]
    for _ in range(layer.segment_count):
        kernel = np.convolve(kernel, segment_kernel)[: len(steps)]
    kernel = kernel[: np.searchsorted(kernel.cumsum(), 1 - _KERNEL_TOLERANCE) + 1]
    return kernel / kernel.sum()


def convolve_steps(kernel: np.ndarray, flow_m3s: np.ndarray) -> np.ndarray:
    """Return the response of `kernel` to the (..., step, member) `flow_m3s`, with no flow before its first step."""
    steps = np.arange(flow_m3s.shape[-2])
    return _select_weights(kernel, steps[:, None] - steps) @ flow_m3s


def _select_weights(kernel: np.ndarray, delays: np.ndarray) -> np.ndarray:
    return np.where((delays >= 0) & (delays < len(kernel)), kernel.take(delays, mode="clip"), 0)
