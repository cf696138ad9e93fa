"""The numba decorators of the tree kernels, and the low-level primitives that the kernels share."""

from collections.abc import Callable
from math import log, sqrt
from pathlib import Path
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable

from floodfan.utils.compilation import create_kernel_decorator

kernel = create_kernel_decorator(Path(__file__).parent)

_SUBROUTINE_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

# The IEEE 754 binary64 layout, and the bit patterns of three constants.
_MANTISSA_BITS = 52
_EXPONENT_MASK = 0x7FF
_EXPONENT_BIAS = 1023
_SQRT_HALF_BITS, _ONE_BITS, _TWO_TO_52_BITS = np.array([sqrt(0.5), 1, 2**52]).view(np.int64).tolist()

# The Taylor coefficients of 2 atanh(x) / ln 2, by power of x.
_C1, _C3, _C5, _C7, _C9, _C11, _C13, _C15, _C17 = (2 / log(2) / power for power in range(1, 18, 2))


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` into each kernel that calls it. Called from Python, it runs as plain Python.

    `function` must neither allocate nor return an array, because it is compiled without reference counting, which
    would take a fifth of the time of a fit.
    """
    return register_jitable(**_SUBROUTINE_OPTIONS, fastmath={"contract"})(function)  # fused multiply-add


def inline_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """As `subroutine`, but always inlined, because a loop that contains a call does not vectorise."""
    return register_jitable(**_SUBROUTINE_OPTIONS, fastmath={"contract"}, forceinline=True)(function)


def reduction[Function: Callable[..., Any]](function: Function) -> Function:
    """As `subroutine`, but the compiler may reorder the floating-point sums of `function` to vectorise them."""
    return register_jitable(**_SUBROUTINE_OPTIONS, fastmath={"reassoc", "nsz"})(function)


@inline_subroutine
def approximate_log2(number: float) -> float:
    """Return log2(`number`) to within 2e-15 or one rounding error. Unlike the C library's, this function vectorises.

    With number = m × 2^e and m in [√½, √2), log2(number) = e + 2 atanh((m − 1) / (m + 1)) / ln 2. The result is
    finite even for `number` ≤ 0, so that multiplying by a weight of 0 cancels it.
    """
    bits = np.float64(number).view(np.int64) + (_ONE_BITS - _SQRT_HALF_BITS)
    exponent_bits = np.int64(bits >> _MANTISSA_BITS & _EXPONENT_MASK | _TWO_TO_52_BITS)
    exponent = exponent_bits.view(np.float64) - (2.0**_MANTISSA_BITS + _EXPONENT_BIAS)
    mantissa = np.int64((bits & (1 << _MANTISSA_BITS) - 1) + _SQRT_HALF_BITS).view(np.float64)
    x = (mantissa - 1) / (mantissa + 1)
    x2 = x * x
    x4 = x2 * x2
    low_order_terms = _C1 + _C3 * x2 + (_C5 + _C7 * x2) * x4
    high_order_terms = _C9 + _C11 * x2 + (_C13 + _C15 * x2 + _C17 * x4) * x4
    return exponent + x * (low_order_terms + high_order_terms * (x4 * x4))


@intrinsic
def count_bits(typing_context: Any, word: Any) -> Any:
    """Return the population count of a uint64 `word`. Only compiled code can call it."""
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])
