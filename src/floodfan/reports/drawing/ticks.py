"""Round numbers and times for the ticks of an axis, and their labels. A time is a count of days since 1970."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

DECIMAL_STEPS = 1, 2, 5

_MS_PER_DAY = 86_400_000
_MAX_DECIMAL_COUNT = 6
_MAX_PLAIN_NUMBER = 1e10
_EPOCH_YEAR = 1970
# For each NumPy unit: its approximate length in days, and the multiples of it that ticks may be apart.
_TIME_STEPS = {
    "m": (1 / 1440, (1, 5, 10, 30)),
    "h": (1 / 24, (1, 2, 3, 6, 12)),
    "D": (1, (1, 2, 3, 5, 7, 14)),
    "M": (30.4, (1, 2, 3, 6)),
    "Y": (365.25, (1, 2, 5, 10, 20, 50, 100, 1000)),
}
# For ticks of each unit: the format of a label, and that of a second line, which is shown where it changes.
_TIME_FORMATS = {
    "en": {"Y": ("%Y", ""), "M": ("%b", "%Y"), "D": ("{day} %b", "%Y"), "m": ("%H:%M", "{day} %b")},
    "zh": {"Y": ("%Y", ""), "M": ("%Y-%m", ""), "D": ("%m-%d", "%Y"), "m": ("%H:%M", "%m-%d")},
}
_FULL_DATE_FORMATS = {"en": "{day} %b %Y", "zh": "%Y-%m-%d"}


def convert_to_days(times: np.ndarray) -> np.ndarray:
    return (times - np.datetime64(0, "D")) / np.timedelta64(1, "D")


def convert_to_times(days: Any) -> np.ndarray:
    return np.round(np.multiply(days, _MS_PER_DAY)).astype("datetime64[ms]")


def generate_number_ticks(
    low: float, high: float, max_interval_count: float, steps: Sequence[float] = DECIMAL_STEPS
) -> Iterator[np.ndarray]:
    """Yield ever sparser ticks from `low` to `high`, at multiples of one of `steps` times a power of ten."""
    min_interval = (high - low) / max_interval_count
    first_exponent = math.floor(math.log10(min_interval))
    for interval in (step * 10.0**exponent for exponent in range(first_exponent, first_exponent + 3) for step in steps):
        if interval >= min_interval * (1 - 1e-9):
            yield interval * np.arange(math.ceil(low / interval - 1e-9), math.floor(high / interval + 1e-9) + 1)


def compute_number_ticks(low: float, high: float, max_interval_count: int) -> list[float]:
    """Return the densest round ticks from `low` to `high` that `max_interval_count` allows."""
    return next(generate_number_ticks(low, high, max_interval_count)).tolist()


def generate_time_ticks(low: float, high: float, max_interval_count: float) -> Iterator[np.ndarray]:
    """Yield ever sparser ticks at round times from `low` to `high`."""
    for unit, (unit_days, multiples) in _TIME_STEPS.items():
        first, last = convert_to_times([low, high]).astype(f"datetime64[{unit}]").astype(np.int64)
        for multiple in multiples:
            if multiple * unit_days * max_interval_count >= high - low:
                start = first - (first + (_EPOCH_YEAR if unit == "Y" else 0)) % multiple
                ticks = convert_to_days(np.arange(start, last + 1, multiple).astype(f"datetime64[{unit}]"))
                yield ticks[ticks >= low - 1 / _MS_PER_DAY]


def format_number_ticks(ticks: np.ndarray) -> list[str]:
    """Return labels with the same count of decimals, which is the least that states every tick."""
    tolerance = 1e-6 * (np.ptp(ticks) if len(ticks) > 1 else np.abs(ticks).sum())
    number_format = "z.8g"
    if (np.abs(ticks) < _MAX_PLAIN_NUMBER).all():
        exact_counts = (n for n in range(_MAX_DECIMAL_COUNT + 1) if (abs(ticks.round(n) - ticks) <= tolerance).all())
        number_format = next((f"z,.{count}f" for count in exact_counts), number_format)
    return [format(tick, number_format).replace("-", "−") for tick in ticks.tolist()]


def format_time_ticks(ticks: np.ndarray, language: str) -> list[str]:
    """Return labels in the coarsest unit that states every tick. The first has the year."""
    times = convert_to_times(ticks)
    unit = next((unit for unit in "YMD" if (times.astype(f"datetime64[{unit}]") == times).all()), "m")
    labels: list[str] = []
    previous_context = ""
    for time in times.tolist():
        text, context = (time.strftime(pattern).format(day=time.day) for pattern in _TIME_FORMATS[language][unit])
        second_line = context
        if unit == "m" and not labels:
            second_line = time.strftime(_FULL_DATE_FORMATS[language]).format(day=time.day)
        labels.append(text if context == previous_context else f"{text}\n{second_line}")
        previous_context = context
    return labels
