"""Round numbers, for the thresholds and coefficients of rules that are read aloud."""

import math

_STEP_MANTISSAS = 5, 2, 1


def find_roundest(low: float, high: float) -> float:
    """Return a number in [`low`, `high`) that is a multiple of the largest step of 1, 2 or 5 times a power of ten.

    Among several multiples of that step, it is the nearest to the middle. `low` must be less than `high`.
    """
    if low <= 0 < high:
        return 0.0
    exponent = math.floor(math.log10(high - low)) + 1
    while True:
        for mantissa in _STEP_MANTISSAS:
            step = mantissa * 10.0**exponent
            for multiple in (round((low + high) / 2 / step), math.ceil(round(low / step, 9))):
                number = float(f"{multiple * mantissa}e{exponent}")
                if low <= number < high:
                    return number
        exponent -= 1


def round_within(value: float, tolerance: float) -> float:
    """Return the roundest number that is within `tolerance` of `value`."""
    return find_roundest(value - tolerance, value + tolerance) if value - tolerance < value + tolerance else value


def round_coefficient(value: float, tolerance: float) -> float:
    """Return the roundest number within `tolerance` of `value`, but with two significant digits at most."""
    roundest = round_within(value, tolerance)
    return roundest if float(f"{roundest:.2g}") == roundest else float(f"{value:.2g}")
