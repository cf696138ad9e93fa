"""The SIMD vector type in which the model's equations are compiled, with a parameter set in each lane.

Time steps depend on each other but parameter sets do not, so the speed comes from running sets together. An equation is
written once, as plain NumPy. To compile it, it is called with `Vector` arguments, each of whose operations emits LLVM
instructions. Python's own control flow and constants are therefore resolved at compile time. No operation mixes lanes
or reorders arithmetic, so a lane's result is independent of the other lanes and of their count, bit for bit.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.lib.mixins import NDArrayOperatorsMixin

from floodfan.utils.compilation import cgutils, create_kernel_decorator

LANE_COUNT = 32  # a multiple of the block of every processor
TINY = 1e-60
_DECAY_FLOOR = 1e-100

_REGISTERS_PER_BLOCK = 4  # independent instructions hide each other's latency, but more of them spill
_MANTISSA_BIT_COUNT = 52
_EXPONENT_BIAS = 1023
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ROUNDING_OFFSET = 1.5 * 2.0**_MANTISSA_BIT_COUNT  # adding it leaves the nearest integer in the lowest bits
_ROUNDING_OFFSET_BITS = int(np.float64(_ROUNDING_OFFSET).view(np.int64))
_MIN_BINARY_EXPONENT = -300.0  # of a power; products of such results are never denormal
# Chebyshev interpolants, with relative errors of 5e-12. The first is of log2((1 + r) / (1 - r)) / r in r², for
# |r| ≤ 3 - √8. The second is of (2^z - 1) / z, for |z| ≤ 1/2.
_LOG2_COEFFICIENTS = 2.8853900817899856, 0.9617966734529662, 0.5770835657752669, 0.41167377863246163, 0.340711829761519
_EXP2_COEFFICIENTS = (
    0.6931471805568328, 0.24022650695888528, 0.05550410906323894, 0.009618129135219533,
    0.0013333478475647809, 0.00015403475202901973, 1.5303700209301496e-05, 1.3250801202957518e-06,
)  # fmt: skip

type Lanes = Any
"""A `Vector` or a constant while a kernel is compiled, and otherwise a NumPy array."""

kernel = create_kernel_decorator(Path(__file__).parent)


@cache
def get_register_width() -> int:
    """Return the lanes in one register of the processor that numba targets. LLVM splits 4 into narrower registers."""
    from numba.core.registry import cpu_target  # slow to import

    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return 8 if "+avx512f" in features.split(",") else 4


def get_block_width() -> int:
    """Return the lane count at which the processor that numba targets runs the model fastest."""
    return _REGISTERS_PER_BLOCK * get_register_width()


class Vector(NDArrayOperatorsMixin):
    """LLVM vectors of floats or of booleans, one in each of `registers`. A single one is broadcast against several.

    LLVM would split a wider vector by itself, but would pack and unpack its masks at every branch.
    """

    def __init__(self, builder: ir.IRBuilder, registers: Sequence[ir.Value]) -> None:
        self.builder = builder
        self.registers = tuple(registers)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Lanes) -> Lanes:
        if ufunc is np.power:
            return _compute_power(*operands)
        simplified = _simplify_operation(ufunc, *operands) if len(operands) == 2 else None
        return _emit_operation(_EMITTERS[ufunc], *operands) if simplified is None else simplified

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Lanes:
        """`np.any` is true, because any lane may be at run time. So it skips only work on constants."""
        return True if function is np.any else _emit_operation(_EMITTERS[function], *operands)

    def __bool__(self) -> bool:
        raise TypeError("a Vector has no value at compile time: use np.where or branch_on_any")

    def emit_any(self) -> ir.Value:
        """Return the run-time boolean of whether any lane of this mask is true."""
        mask = reduce(self.builder.or_, self.registers)
        packed = self.builder.bitcast(mask, ir.IntType(mask.type.count))
        return self.builder.icmp_unsigned("!=", packed, packed.type(0))


def select_register(value: Any, index: int | None) -> Any:
    """Return the lanes of register `index` of `value`, or all if that is None. `value` may be a nested NamedTuple."""
    if isinstance(value, tuple):
        return type(value)(*(select_register(field, index) for field in value))
    if isinstance(value, Vector) and index is not None:
        return Vector(value.builder, [value.registers[index % len(value.registers)]])
    return value


class Variable:
    """A vector with the shape of `template`, whose `value` can be assigned within a run-time branch or loop."""

    def __init__(self, template: Vector, value: Lanes) -> None:
        self._builder = template.builder
        self._type = ir.VectorType(ir.DoubleType(), template.registers[0].type.count)
        self._pointers = [cgutils.alloca_once(self._builder, self._type) for _ in template.registers]
        self.value = value

    @property
    def value(self) -> Lanes:
        return Vector(self._builder, [self._builder.load(pointer) for pointer in self._pointers])

    @value.setter
    def value(self, value: Lanes) -> None:
        for index, pointer in enumerate(self._pointers):
            self._builder.store(get_register(value, index, self._type.count), pointer)


def get_register(value: Lanes, index: int, width: int) -> ir.Value:
    """Return register `index` of a vector, or a constant in each of `width` lanes."""
    if isinstance(value, Vector):
        return value.registers[index % len(value.registers)]
    return ir.VectorType(ir.DoubleType(), width)([float(value)] * width)


def branch_on_any(mask: Lanes, compute_general: Callable[[], Any], compute_special: Callable[[], Any]) -> Any:
    """Return the tuple of `compute_general` if any lane of `mask` is true, and otherwise that of `compute_special`.

    Both must give the same results in a lane that is false, bit for bit.
    """
    if not isinstance(mask, Vector):
        return compute_general() if np.any(mask) else compute_special()
    with mask.builder.if_else(mask.emit_any()) as (general_branch, special_branch):
        with general_branch:
            variables = [Variable(mask, result) for result in compute_general()]
        with special_branch:
            _assign_variables(variables, compute_special())
    return [variable.value for variable in variables]


def iterate_lanes(counts: Lanes, advance: Callable[..., tuple[Lanes, ...]], values: tuple[Lanes, ...]) -> Any:
    """Replace `values` by `advance(*values)` in each lane, as many times as its `counts`, which are at least 1."""

    def advance_active_lanes(index: Lanes, *old_values: Lanes) -> list[Lanes]:
        pairs = zip(advance(*old_values), old_values, strict=True)
        return [index + 1, *(np.where(counts > index, new, old) for new, old in pairs)]

    if not isinstance(counts, Vector):
        return reduce(lambda state, _: advance_active_lanes(*state), range(int(np.max(counts))), [0, *values])[1:]
    builder = counts.builder
    variables = [Variable(select_register(counts, 0), 0), *(Variable(counts, value) for value in values)]
    loop = builder.append_basic_block()
    end = builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    _assign_variables(variables, advance_active_lanes(*(variable.value for variable in variables)))
    builder.cbranch((counts > variables[0].value).emit_any(), loop, end)
    builder.position_at_end(end)
    return [variable.value for variable in variables[1:]]


def multiply_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Return a × b + c. Compiled, it is rounded once if the processor has the instruction."""
    operands = a, b, c
    has_vector = any(isinstance(operand, Vector) for operand in operands)
    if not has_vector or any(_is_constant(operand, 0) for operand in operands):
        return a * b + c
    return _emit_operation(partial(_emit_intrinsic, "fmuladd"), *operands)


def multiply_above_floor(a: Lanes, b: Lanes) -> Lanes:
    """Return a × b plus a floor far below TINY. Like `flush_to_zero` it prevents denormals, but at no cost."""
    return multiply_add(a, b, _DECAY_FLOOR)


def flush_to_zero(value: Lanes) -> Lanes:
    """Return 0 for a `value` up to TINY. A decaying store would become denormal, which is many times slower."""
    return np.where(value > TINY, value, 0.0)


def _assign_variables(variables: Sequence[Variable], values: Sequence[Lanes]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.value = value


def _is_constant(operand: Lanes, value: float) -> bool:
    return not isinstance(operand, Vector) and operand == value


def _simplify_operation(ufunc: np.ufunc, left: Lanes, right: Lanes) -> Lanes | None:
    """Return the result of an operation with a constant 0 that needs no instruction for finite values, or None."""
    if ufunc in (np.add, np.subtract) and _is_constant(right, 0):
        return left
    if ufunc is np.add and _is_constant(left, 0):
        return right
    if ufunc is np.multiply and _is_constant(right, 0):
        return 0.0
    return 0.0 if ufunc in (np.multiply, np.divide) and _is_constant(left, 0) else None


def _emit_operation(emit: Callable[..., ir.Value], *operands: Lanes) -> Vector:
    """Return the result of `emit(builder, *registers)` for each register of `operands`."""
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    builder = vectors[0].builder
    width = vectors[0].registers[0].type.count
    indices = range(max(len(vector.registers) for vector in vectors))
    return Vector(builder, [emit(builder, *(get_register(x, index, width) for x in operands)) for index in indices])


def _emit_intrinsic(name: str, builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    vector = operands[0].type
    signature = ir.FunctionType(vector, [vector] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{vector.count}f64")
    return builder.call(function, operands)


_EMITTERS: dict[Any, Callable[..., ir.Value]] = {
    np.add: ir.IRBuilder.fadd,
    np.subtract: ir.IRBuilder.fsub,
    np.multiply: ir.IRBuilder.fmul,
    np.divide: ir.IRBuilder.fdiv,
    np.negative: ir.IRBuilder.fneg,
    np.greater: lambda builder, a, b: builder.fcmp_ordered(">", a, b),
    np.not_equal: lambda builder, a, b: builder.fcmp_unordered("!=", a, b),
    np.maximum: lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b),
    np.minimum: lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b),
    np.where: ir.IRBuilder.select,
    np.absolute: partial(_emit_intrinsic, "fabs"),
    np.ceil: partial(_emit_intrinsic, "ceil"),
    np.floor: partial(_emit_intrinsic, "floor"),
    np.sqrt: partial(_emit_intrinsic, "sqrt"),
}


def _operate_on_bits(instruction: str, left: Vector, right: Vector | int) -> Vector:
    """Apply an LLVM integer instruction to the 64 bits of each float."""

    def emit(builder: ir.IRBuilder, *registers: ir.Value) -> ir.Value:
        width = registers[0].type.count
        if width == 1:  # LLVM would move a single float to an integer register and back, which takes longer
            pairs = [_emit_intrinsic("arithmetic.fence", builder, _resize(builder, value, 2)) for value in registers]
            return _resize(builder, _emit_intrinsic("arithmetic.fence", builder, emit(builder, *pairs)), 1)
        integers = ir.VectorType(ir.IntType(64), width)
        bits = [builder.bitcast(register, integers) for register in registers]
        if isinstance(right, int):
            bits.append(integers([right] * width))
        return builder.bitcast(getattr(builder, instruction)(*bits), registers[0].type)

    return _emit_operation(emit, left) if isinstance(right, int) else _emit_operation(emit, left, right)


def _resize(builder: ir.IRBuilder, register: ir.Value, width: int) -> ir.Value:
    """Return the first `width` lanes of `register`. Those beyond its end are undefined."""
    indices = ir.VectorType(cgutils.int32_t, width)(list(range(width)))
    return builder.shuffle_vector(register, register.type(ir.Undefined), indices)


def _evaluate_polynomial(coefficients: Sequence[float], x: Vector) -> Vector:
    """Use Estrin's scheme, whose chain of dependent operations is shorter than Horner's. The constant term is first."""
    terms: Sequence[Lanes] = coefficients
    while len(terms) > 1:
        terms = [multiply_add(pair[1], x, pair[0]) if pair[1:] else pair[0] for pair in batched(terms, 2, strict=False)]
        x = x * x
    return terms[0]


def _split_float(x: Vector) -> tuple[Vector, Vector]:
    """Return the mantissa, between the square roots of 1/2 and 2, and the binary exponent of a non-negative `x`."""
    # The bias keeps the bits positive, because AVX2 has no arithmetic shift of 64 bits.
    bits = _operate_on_bits("add", x, (_EXPONENT_BIAS << _MANTISSA_BIT_COUNT) - _SQRT_HALF_BITS)
    mantissa = _operate_on_bits("add", _operate_on_bits("and_", bits, 2**_MANTISSA_BIT_COUNT - 1), _SQRT_HALF_BITS)
    exponent = _operate_on_bits("or_", _operate_on_bits("lshr", bits, _MANTISSA_BIT_COUNT), _ROUNDING_OFFSET_BITS)
    return mantissa, exponent - (_ROUNDING_OFFSET + _EXPONENT_BIAS)


def _compute_exp2(x: Vector) -> Vector:
    rounded = x + _ROUNDING_OFFSET
    fraction = x - (rounded - _ROUNDING_OFFSET)
    power = multiply_add(_evaluate_polynomial(_EXP2_COEFFICIENTS, fraction), fraction, 1.0)
    return _operate_on_bits("add", power, _operate_on_bits("shl", rounded, _MANTISSA_BIT_COUNT))


def _compute_power(base: Lanes, exponent: Lanes) -> Vector:
    """Return `base ** exponent`, for bases from 0 to 1 and results below 2^1000.

    The C library's pow is scalar, so it would prevent vectorisation. The relative error is near 1e-11. The result is
    exact at base 1, so a small offset from 1 keeps its relative accuracy, which the capacity curves rely on.
    """
    if isinstance(base, Vector):
        mantissa, binary_exponent = _split_float(base)
        ratio = (mantissa - 1.0) / (mantissa + 1.0)
        series = _evaluate_polynomial(_LOG2_COEFFICIENTS, ratio * ratio)
        log2_power = multiply_add(series, ratio * exponent, binary_exponent * exponent)
    else:
        log2_power = math.log2(base) * exponent
    return _compute_exp2(np.maximum(log2_power, _MIN_BINARY_EXPONENT))
