"""Memoization of what several summaries derive from one immutable result."""

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

_values_by_result: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()


def cache_per_result[Result, Value](function: Callable[[Result], Value]) -> Callable[[Result], Value]:
    """Memoize `function` while its argument is alive. Its value must not refer to that, or depend on the language."""

    @wraps(function)
    def get_value(result: Result) -> Value:
        values = _values_by_result.setdefault(result, {})
        if function not in values:
            values[function] = function(result)
        value: Value = values[function]
        return value

    return get_value


def share_cache[Result](original: object, copy: Result) -> Result:
    """Return `copy`, which must have the same fields as `original`, with the values memoized for that."""
    _values_by_result[copy] = _values_by_result.setdefault(original, {})
    return copy
