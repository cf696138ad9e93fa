"""A forecaster's adjustment of one station's forecast: its limits, and the peaks, colour and hydrograph that follow.

Flow and level are adjusted together, through the forecast's own rating; so are a pool's storage and level.
"""

from datetime import datetime, timedelta
from typing import Literal, Self

import numpy as np
from pydantic import Field, NaiveDatetime, model_validator

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.models import Model, Reason
from floodfan.workspace.overview import UNRELIABLE_CONDITIONS, WARNING_COLORS, Condition
from floodfan.workspace.station_forecasts import Color, ColorThreshold, Fan, Quantity, StationForecast

LEVEL_QUANTITIES = "level_m", "pool_level_m"
POOL_QUANTITIES = "pool_level_m", "storage_million_m3"

_MAX_PEAK_RATIO = 5  # between an adjusted peak and the model's, so that a misplaced decimal point is outside
_MIN_RECESSION_FRACTION = 0.5  # of the model's peak, where that is below the present flow
_MIN_FLOW_RANGE_M3S = 1
_LIMIT_MARGIN_M = 1  # above the highest warning line
_POOL_RISE_RATIO = 3  # of the margin above the pool's 95% peak, to the rise to that peak
_MIN_POOL_MARGIN_M = 2
_MIN_POOL_MARGIN_FRACTION = 0.2  # of a storage


class Adjustment(Model):
    """A value that is None stays the model's."""

    peak: float | None = Field(default=None, ge=-1e3, le=1e7)
    quantity: Quantity | None = None  # of `peak`; by default that of the forecast's first fan
    peak_time: NaiveDatetime | None = None
    color: Literal["red", "orange", "yellow", "blue", "plain"] | None = None
    is_lower_color_confirmed: bool = False  # required for a `color` below that of a threshold that is reached
    reason: Reason | None = None

    @model_validator(mode="after")
    def _validate_reason(self) -> Self:
        if not self.is_empty and not self.reason:
            raise InputError(Message("issuing.reason_required"))
        return self

    @property
    def changes_hydrograph(self) -> bool:
        return self.peak is not None or self.peak_time is not None

    @property
    def is_empty(self) -> bool:
        return not self.changes_hydrograph and self.color is None


class Section(Model):
    """One station of a bulletin."""

    station_id: int
    name: str
    is_reservoir: bool
    condition: Condition  # when `forecast` was copied
    other_utc_offset_h: float | None = None  # as in StationState
    forecast: StationForecast
    adjustment: Adjustment = Adjustment()
    previous_adjustment: Adjustment | None = None  # not applied: an update of the draft invalidated it

    @property
    def has_pool(self) -> bool:
        return self.forecast.fans[0].quantity in POOL_QUANTITIES

    @property
    def is_indeterminate(self) -> bool:
        """Whether the model gives no peak."""
        return self.forecast.summary.peak_time is None

    @property
    def adjustable_fans(self) -> list[Fan]:
        """A pool follows from its inflow and release only by routing, so those are changed in a what-if."""
        return self.forecast.fans[:1] if self.has_pool else self.forecast.fans

    @property
    def step_times(self) -> list[datetime]:
        """`forecast.times`, as a peak time is stated: a pool's is an instant, so a daily step stands at its end."""
        summary = self.forecast.summary
        offset = summary.basis_time - summary.issued if self.has_pool else timedelta()
        return [time + offset for time in self.forecast.times]

    @property
    def valid_until(self) -> datetime:
        summary = self.forecast.summary
        return summary.basis_time + (self.forecast.times[-1] - summary.issued)

    @property
    def peak_time(self) -> datetime | None:
        return self.adjustment.peak_time or self.forecast.summary.peak_time

    @property
    def model_color(self) -> Color:
        color = self.forecast.summary.color
        return color if color in WARNING_COLORS or self.condition == "ok" else "doubt"

    @property
    def model_peaks(self) -> dict[Quantity, float]:
        return {fan.quantity: fan.peak.q50 for fan in self.forecast.fans}

    @property
    def issued_peaks(self) -> dict[Quantity, float]:
        peaks = self.model_peaks
        if (peak := self.adjustment.peak) is not None:
            quantity = self.forecast.find_fan(self.adjustment.quantity).quantity
            base_value = self.convert_to_base(quantity, peak)
            for fan in self.adjustable_fans:
                value = peak if fan.quantity == quantity else self.convert_from_base(fan.quantity, base_value)
                # A level is issued in centimetres, so that value is the one to compare with a threshold.
                peaks[fan.quantity] = round(float(value), 2) if fan.quantity in LEVEL_QUANTITIES else float(value)
        return peaks

    @property
    def issued_color(self) -> Color:
        """The forecaster's; or else the model's, unless the adjusted peak is on the other side of a threshold."""
        if self.adjustment.color:
            return self.adjustment.color
        issued = self.find_reached_threshold(self.issued_peaks)
        issued_severity = get_severity(issued)
        model = self.find_reached_threshold(self.model_peaks)
        if issued_severity < get_severity(model):
            return issued.color if issued else "plain" if self.condition == "ok" else "doubt"
        is_raised = self.adjustment.peak is not None and issued_severity > get_severity(self.model_color)
        return issued.color if issued and is_raised else self.model_color

    def find_reached_threshold(self, peaks: dict[Quantity, float]) -> ColorThreshold | None:
        """Return the most severe threshold that is exceeded now, or that `peaks` reach."""
        reached = (
            threshold
            for threshold in self.forecast.thresholds
            if threshold.is_exceeded or peaks.get(threshold.quantity, -np.inf) >= threshold.value
        )
        return max(reached, key=get_severity, default=None)

    def find_understated_threshold(self) -> ColorThreshold | None:
        """Return the threshold that is reached, if the forecaster chose a less severe colour than it has."""
        threshold = self.find_reached_threshold(self.issued_peaks)
        color = self.adjustment.color
        return threshold if color and threshold and get_severity(color) < get_severity(threshold) else None

    def convert_to_base(self, quantity: Quantity, values: object) -> np.ndarray:
        """Return `values` of `quantity` as flows in m³/s, or for a pool as storages in 10⁶ m³."""
        array = np.array(values, float)
        curve = self.forecast.curve
        return np.interp(array, curve.levels_m, curve.values) if curve and quantity in LEVEL_QUANTITIES else array

    def convert_from_base(self, quantity: Quantity, values: object) -> np.ndarray:
        array = np.array(values, float)
        curve = self.forecast.curve
        return np.interp(array, curve.values, curve.levels_m) if curve and quantity in LEVEL_QUANTITIES else array

    def compute_peak_range(self, fan: Fan) -> tuple[float, float]:
        """Return the lowest and the highest plausible peak of `fan`, which is one of `adjustable_fans`."""
        if self.has_pool:
            present = fan.median[0] or fan.peak.q05
            min_margin = _MIN_POOL_MARGIN_M if self.forecast.curve else _MIN_POOL_MARGIN_FRACTION * fan.peak.q95
            margin = max(_POOL_RISE_RATIO * (fan.peak.q95 - present), min_margin)
            low, high = min(present, fan.peak.q50), max(fan.peak.q95, fan.so_far or -np.inf) + margin
        else:
            flow = self.forecast.find_fan("flow_m3s")
            present = flow.median[0] or 0
            low = present if flow.peak.q50 >= present else _MIN_RECESSION_FRACTION * flow.peak.q50
            low = max(low, flow.peak.q50 / _MAX_PEAK_RATIO)
            high = max(
                _MAX_PEAK_RATIO * max(flow.peak.q50, present, flow.so_far or 0), flow.peak.q95, _MIN_FLOW_RANGE_M3S
            )
            low, high = self.convert_from_base(fan.quantity, [low, high])
        if (curve := self.forecast.curve) and fan.quantity in LEVEL_QUANTITIES:
            # A forecaster must be able to warn of a flood that the model has missed.
            limits_m = [
                line.value + _LIMIT_MARGIN_M for line in self.forecast.thresholds if line.quantity == fan.quantity
            ]
            high = max(high, min(max(limits_m, default=high), _MAX_PEAK_RATIO * fan.peak.q50))
            high = min(high, curve.levels_m[-1])
        return float(np.floor(100 * low) / 100), float(np.ceil(100 * high) / 100)

    def validate_adjustment(self) -> None:
        """Raise InputError if the adjustment is implausible, or if its colour would mislead."""
        adjustment = self.adjustment
        if adjustment.peak is not None:
            fan = self.forecast.find_fan(adjustment.quantity)
            if adjustment.quantity not in (None, fan.quantity) or fan not in self.adjustable_fans:
                labels = [describe_quantity(fan.quantity, self.is_reservoir) for fan in self.adjustable_fans]
                raise InputError(Message("issuing.quantity_not_adjustable", station=self.name, quantities=labels))
            low, high = self.compute_peak_range(fan)
            if not low <= adjustment.peak <= high:
                peak, start, end = (
                    describe_value(value, fan.quantity, is_exact=True) for value in (adjustment.peak, low, high)
                )
                raise InputError(Message("issuing.peak_implausible", station=self.name, peak=peak, low=start, high=end))
        if self.is_indeterminate and (adjustment.peak is None) != (adjustment.peak_time is None):
            raise InputError(Message("issuing.peak_and_time_required", station=self.name))
        times = self.step_times
        if adjustment.peak_time and not times[0] < adjustment.peak_time <= times[-1]:
            raise InputError(Message("issuing.time_outside", station=self.name, start=times[0], end=times[-1]))
        if adjustment.color == "plain" and self.condition in UNRELIABLE_CONDITIONS:
            raise InputError(Message("issuing.all_clear_refused", station=self.name))
        if (threshold := self.find_understated_threshold()) and not adjustment.is_lower_color_confirmed:
            color = describe_color(threshold.color)
            raise InputError(
                Message("issuing.color_too_low", station=self.name, limit=str(threshold.label), color=color)
            )

    def compute_hydrograph(self, quantity: Quantity) -> np.ndarray:
        """Return the issued values of `quantity` at `forecast.times`, for an adjustment that `changes_hydrograph`.

        `quantity` is that of one of `adjustable_fans`, or for a pool its storage.
        """
        fan = self.forecast.fans[0] if self.has_pool else self.forecast.find_fan("flow_m3s")
        peaks = self.issued_peaks
        steps = (np.array(self.step_times, "datetime64[s]") - np.datetime64(self.peak_time, "s")).astype(float)
        peak_index = 1 + int(np.abs(steps[1:]).argmin())
        peak = float(self.convert_to_base(fan.quantity, peaks[fan.quantity]))
        base_values = reshape_hydrograph(self.convert_to_base(fan.quantity, fan.median), peak, peak_index)
        values = self.convert_from_base(quantity, base_values)
        if quantity in peaks:  # the conversion does not return a rounded level exactly
            values[1:] = np.minimum(values[1:], peaks[quantity])
            values[peak_index] = peaks[quantity]
        return values


def reshape_hydrograph(median: np.ndarray, peak: float, peak_index: int) -> np.ndarray:
    """Return `median`, changed so that its maximum is `peak` at `peak_index`. Index 0 is the present, and may be NaN.

    Each limb is stretched linearly in time. The rise above the present value is scaled up to the peak, or is linear if
    the median does not rise. The recession is multiplied by the ratio of the peaks.
    """
    median = np.where(np.isnan(median), median[1], median)
    indices = np.arange(len(median))
    model_index = 1 + int(median[1:].argmax())
    present = median[0]
    model_peak = median[model_index]

    rise = np.interp(np.linspace(0, model_index, peak_index + 1), indices, median)
    if model_peak > present:
        rise += (peak - model_peak) * np.clip((rise - present) / (model_peak - present), 0, 1)
    else:
        rise = np.linspace(present, peak, peak_index + 1)
    recession = np.interp(np.linspace(model_index, indices[-1], len(median) - peak_index), indices, median)[1:]
    recession = recession * peak / model_peak if model_peak > 0 else np.zeros(len(recession))
    return np.concatenate([[present], np.clip([*rise[1:-1], peak, *recession], 0, peak)])


def get_severity(item: ColorThreshold | str | None) -> int:
    """Return 4 for the colour red or its threshold, and 0 for anything but a warning colour."""
    color = item.color if isinstance(item, ColorThreshold) else item
    return len(WARNING_COLORS) - WARNING_COLORS.index(color) if color in WARNING_COLORS else 0


def describe_color(color: str) -> Message:
    return Message(f"system_reports.badge_{color}")


def describe_quantity(quantity: str, is_reservoir: bool) -> Message:
    """Return the name of the peak of `quantity`."""
    return Message("issuing.peak_inflow" if is_reservoir and quantity == "flow_m3s" else f"issuing.peak_{quantity}")


def describe_value(value: float, quantity: str, *, is_exact: bool = False) -> Message:
    """Return `value` with its unit. A flow has three significant digits, unless `is_exact`."""
    if quantity in LEVEL_QUANTITIES:
        return Message("reports.level", level_m=value)
    if quantity == "storage_million_m3":
        return Message("reservoirs.storage", millions=f"{value:,.2f}")
    return Message("reports.exact_flow" if is_exact else "reports.flow", flow_m3s=value)
