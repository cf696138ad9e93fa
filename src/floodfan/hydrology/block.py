"""The memory and the time loop of one block of members, as a component's `emit_steps` sees them at compile time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from floodfan.hydrology.simd import Lanes, Variable, Vector, get_register
from floodfan.utils.compilation import cgutils

_PREFETCH_STEP_COUNT = 12  # the rows of a wide outflow are too far apart for the processor to predict
_CACHE_LINE_LANE_COUNT = 8

type Index = int | ir.Value
"""An integer that is known at compile time, or at run time."""

type OutflowReducer = Callable[[Vector, Matrix, Matrix], None]
"""Emits one step of a reduction, from the outflow, the observations from that step on, and the statistics to update."""


@dataclass(frozen=True)
class Matrix:
    """A view of a (row, lane) array of floats. Indexing emits the loads or stores of a row, and checks no bounds."""

    builder: ir.IRBuilder
    data: ir.Value
    row_length: Index
    register_count: int
    register_width: int

    def __getitem__(self, row: Index) -> Lanes:
        return Vector(self.builder, [self.builder.load(pointer, align=8) for pointer in self._list_pointers(row)])

    def __setitem__(self, row: Index, value: Lanes) -> None:
        for index, pointer in enumerate(self._list_pointers(row)):
            self.builder.store(get_register(value, index, self.register_width), pointer, align=8)

    def slice_from(self, row: Index, column: Index = 0) -> Matrix:
        """Return the view that starts at `row` and `column`. They may be negative."""
        offset = self.builder.add(self.builder.mul(_to_value(row), _to_value(self.row_length)), _to_value(column))
        return replace(self, data=self.builder.gep(self.data, [offset]))

    def select_register(self, index: int | None) -> Matrix:
        """Return the view of the lanes of register `index`, or of all lanes if that is None."""
        if index is None:
            return self
        return replace(self.slice_from(0, index * self.register_width), register_count=1)

    def load_rows(self, row_class: Any) -> Any:
        """Return the NamedTuple `row_class`, with a row in each field."""
        return row_class(*(self[row] for row in range(len(row_class._fields))))

    def update_rows(self, old_rows: tuple[Lanes, ...], new_rows: tuple[Lanes, ...]) -> None:
        """Store those of `new_rows` that are not the same vector as in `old_rows`, which `load_rows` returned."""
        for row, (old, new) in enumerate(zip(old_rows, new_rows, strict=True)):
            if new is not old:
                self[row] = new

    def broadcast(self, row: Index, column: Index = 0) -> Vector:
        """Return one element in every lane."""
        return self.broadcast_scalar(self.builder.load(self.slice_from(row, column).data))

    def broadcast_scalar(self, scalar: ir.Value) -> Vector:
        return Vector(self.builder, [self._pack_register([scalar] * self.register_width)])

    @contextmanager
    def if_index_is_present(self, column: int) -> Iterator[ir.Value]:
        """Yield the whole number at `column` of the first row. The `with` body runs only if that is not negative."""
        index = self.builder.fptosi(self.builder.load(self.slice_from(0, column).data), cgutils.intp_t)
        with self.builder.if_then(self.builder.icmp_signed(">=", index, _to_value(0))):
            yield index

    def load_lagged(self, lags: Vector) -> Vector:
        """Return the element of each lane at the row -`lags`, which are whole numbers."""
        builder = self.builder
        registers = []
        for index, register in enumerate(lags.registers):
            rows = builder.fptosi(builder.fneg(register), ir.VectorType(cgutils.intp_t, self.register_width))
            views = (
                self.slice_from(builder.extract_element(rows, _to_value(lane)), index * self.register_width + lane)
                for lane in range(self.register_width)
            )
            registers.append(self._pack_register([builder.load(view.data) for view in views]))
        return Vector(builder, registers)

    def copy_rows(self, source: Matrix, row_count: Index) -> None:
        with cgutils.for_range(self.builder, _to_value(row_count)) as loop:
            self[loop.index] = source[loop.index]

    def prefetch_row(self, row: int) -> None:
        """Start to fetch `row` for writing. It may lie beyond the array, because a prefetch cannot fault."""
        options = [cgutils.int32_t(value) for value in (1, 3, 1)]  # for writing, into all cache levels, as data
        signature = ir.FunctionType(ir.VoidType(), [self.data.type, *(option.type for option in options)])
        prefetch = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        for column in range(0, self.register_count * self.register_width, _CACHE_LINE_LANE_COUNT):
            self.builder.call(prefetch, [self.slice_from(row, column).data, *options])

    def _list_pointers(self, row: Index) -> list[ir.Value]:
        pointer_type = ir.VectorType(ir.DoubleType(), self.register_width).as_pointer()
        first = self.builder.bitcast(self.slice_from(row).data, pointer_type)
        return [self.builder.gep(first, [_to_value(index)]) for index in range(self.register_count)]

    def _pack_register(self, scalars: list[ir.Value]) -> ir.Value:
        register = ir.VectorType(ir.DoubleType(), len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            register = self.builder.insert_element(register, scalar, _to_value(lane))
        return register


@dataclass(frozen=True)
class Block:
    """One block of members, for one chunk of steps.

    `state` is a copy, in which LLVM cannot move a row into registers, where it would only be spilled. It is followed by
    a free row for each step, so that a lag queue at its end can grow.
    """

    builder: ir.IRBuilder
    step_h: Vector
    step_count: ir.Value
    parameters: Matrix
    state: Matrix
    state_row_count: ir.Value
    inflow: Matrix  # (step, lane), or (step, 1) if `is_inflow_shared`
    is_inflow_shared: ir.Value
    forcing: Matrix  # (step, series)
    output: Matrix  # the (step, lane) outflow, or the (statistic, lane) results of `reducer`
    output_scale: Vector
    reducer: OutflowReducer | None
    observations: Matrix  # (step, column), for `reducer`

    @contextmanager
    def loop_over_steps(self) -> Iterator[ir.Value]:
        """Emit the body of the `with` statement as the time loop, and yield its step."""
        with cgutils.for_range(self.builder, self.step_count) as loop:
            yield loop.index

    def create_variable(self, value: Lanes) -> Variable:
        return Variable(self.state[0], value)

    def may_have_inflow(self, step: ir.Value) -> ir.Value:
        """Return a run-time boolean, which is false only if all members share an inflow of zero."""
        return self.builder.or_(self.builder.not_(self.is_inflow_shared), (self.inflow.broadcast(step) != 0).emit_any())

    def load_inflow(self, step: ir.Value) -> Vector:
        inflow = self.create_variable(self.inflow.broadcast(step))
        with self.builder.if_then(self.builder.not_(self.is_inflow_shared)):
            inflow.value = self.inflow[step]
        return inflow.value

    def emit_outflow(self, step: Index, outflow: Lanes) -> None:
        if self.reducer:
            self.reducer(outflow * self.output_scale, self.observations.slice_from(step), self.output)
        else:
            self.output[step] = outflow * self.output_scale
            self.output.slice_from(step).prefetch_row(_PREFETCH_STEP_COUNT)


def _to_value(index: Index) -> ir.Value:
    return cgutils.intp_t(index) if isinstance(index, int) else index
