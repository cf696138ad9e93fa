"""The base class of components that run as SIMD kernels, and the compiled loops over members and over chunks of steps.

Each subclass has a kernel for each lane count, which numba compiles and caches around the instructions of the
subclass's `emit_steps`. Other kernels call it through a `KernelPointer`, so that they are compiled once for all
components. With a direct call, numba would link and optimise it again within each caller.

Members are grouped in blocks, with one member in each lane. The kernels check no shape: `CompiledComponent` does.
"""

import hashlib
import inspect
import math
from abc import abstractmethod
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from floodfan.hydrology.block import Block, Matrix, OutflowReducer
from floodfan.hydrology.component import Forcing, ModelComponent
from floodfan.hydrology.simd import get_block_width, get_register_width, kernel
from floodfan.utils.compilation import cgutils, intrinsic, types
from floodfan.utils.threads import partition_range, run_in_threads

CHUNK_STEP_COUNT = 512  # the arrays of one chunk stay in the CPU cache
_MIN_THREADED_VALUE_COUNT = 100_000  # with less work in a call, threads mostly wait for each other
_MAX_SCALAR_MEMBER_COUNT = 2
_CACHE_LINE_BYTE_COUNT = 64
_MIN_ALIGNED_VALUE_COUNT = 100_000

_KERNEL_PARTS: dict[str, tuple[type[CompiledComponent], int, OutflowReducer | None]] = {}  # by the kernel's name
_COMPILATION_LOCK = Lock()  # `cache` would let concurrent first calls each compile the kernel


class KernelPointer(NamedTuple):
    """A component's kernel, for `call_kernel`. `address` is valid only in this process, so it must not be pickled."""

    address: int
    step_h: float


class Reduction(NamedTuple):
    """The statistics that `reducer` accumulates from the outflow times `flow_scale`."""

    reducer: OutflowReducer  # a function of a module
    observations: np.ndarray  # (step, column)
    flow_scale: float


class CompiledComponent(ModelComponent):
    """A component that runs the instructions of `emit_steps`.

    `parameters` is (member, parameter), and `state` is (row, member). The attributes of those names are both (row,
    member), with the last member repeated to fill the last block. The kernel's outflow is multiplied by `output_scale`.

    `lane_count` is a power of 2, and is reduced to the processor's block. By default it depends on the member count.
    """

    def __init__(
        self,
        parameters: np.ndarray,
        state: np.ndarray,
        *,
        step_h: float,
        output_scale: float = 1.0,
        lane_count: int | None = None,
    ) -> None:
        self.step_h = float(step_h)
        self.member_count = len(parameters)
        self.lane_count = select_lane_count(self.member_count, lane_count)
        self._output_scale = float(output_scale)
        self._padded_member_count = math.ceil(self.member_count / self.lane_count) * self.lane_count
        self.parameters = self._copy_padded(parameters.T)
        self.state = self._copy_padded(state)

    @classmethod
    @abstractmethod
    def emit_steps(cls, block: Block) -> int:
        """Emit the time loop, which advances `block.state` and calls `block.emit_outflow`.

        Return the number of state rows that stay in their positions. Any later ones are a queue, which has moved down
        by one row for each step.
        """

    @property
    def kernel_pointer(self) -> KernelPointer:
        """The first use for a class and a lane count compiles the kernel, or loads it from numba's cache."""
        return KernelPointer(self._load_kernel()[1], self.step_h)

    def select_forcing(self, forcing: Forcing) -> np.ndarray:
        """Return the (..., series) array that the kernel reads. It also gives the kernel its step count."""
        return forcing.pet_mm[..., None]

    def get_state(self) -> np.ndarray:
        return self.state[:, : self.member_count].copy()

    def set_state(self, state: np.ndarray) -> None:
        self.state[:] = self._pad_members(state)

    def run(self, inflow: np.ndarray, forcing: Forcing) -> np.ndarray:
        return self.run_at_step(self.step_h, inflow, forcing)

    def run_at_step(self, step_h: float, inflow: np.ndarray, forcing: Forcing) -> np.ndarray:
        """Like `run`, at the longer step `step_h`. A longer step needs no longer lag queue."""
        inflow, series, outflow = self._prepare_arrays(inflow, forcing)
        advance_members = self._load_kernel()[0]
        arguments = max(float(step_h), self.step_h), self.parameters, self.state, inflow, series, series, outflow

        def advance_blocks(blocks: range) -> None:
            advance_members(
                *arguments, self._output_scale, blocks.start * self.lane_count, blocks.stop * self.lane_count
            )

        block_count = self._padded_member_count // self.lane_count
        is_threaded = outflow.size >= _MIN_THREADED_VALUE_COUNT
        run_in_threads(advance_blocks, partition_range(block_count) if is_threaded else [range(block_count)])
        return outflow[..., : self.member_count]

    def reduce_outflow(
        self, inflow: np.ndarray, forcing: Forcing, reduction: Reduction, statistics: np.ndarray
    ) -> None:
        """Like `run` on one thread, but update the (statistic, member) `statistics`, and store no outflow."""
        inflow, series = self._prepare_inputs(inflow, forcing)
        if len(reduction.observations) != len(series):
            raise ValueError(f"observations has {len(reduction.observations)} rows, but forcing has {len(series)}")
        padded = self._copy_padded(statistics)
        arrays = self.parameters, self.state, inflow, series, to_kernel_array(reduction.observations), padded
        scale = self._output_scale * reduction.flow_scale
        self._load_kernel(reduction.reducer)[0](self.step_h, *arrays, scale, 0, self._padded_member_count)
        statistics[:] = padded[:, : self.member_count]

    def record_states(self, inflow: np.ndarray, forcing: Forcing, forks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        states = np.tile(self.state, (len(forks), 1, 1))
        outflow = self._run_branches(inflow, forcing, states, forks, is_chained=True)
        self.state[:] = states[-1]
        return outflow, states[..., : self.member_count]

    def run_from_states(
        self, inflow: np.ndarray, forcing: Forcing, states: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        branch_count, step_count = inflow.shape[:2]
        if states.shape != (expected_shape := (branch_count, len(self.state), self.member_count)):
            raise ValueError(f"expected states of shape {expected_shape}, got {states.shape}")
        states = self._copy_padded(states)
        end_rows = step_count * np.arange(1, branch_count + 1)
        outflow = self._run_branches(inflow, forcing, states, end_rows, is_chained=False)
        return outflow, states[..., : self.member_count]

    def _run_branches(
        self, inflow: np.ndarray, forcing: Forcing, states: np.ndarray, end_rows: np.ndarray, *, is_chained: bool
    ) -> np.ndarray:
        """Return the outflow of `_advance_branches`, whose `end_rows` count the steps of all branches."""
        arrays = self._prepare_arrays(inflow, forcing)
        inflow, series, outflow = (array.reshape(-1, array.shape[-1]) for array in arrays)
        end_rows = end_rows.astype(np.int64)
        scale = self._output_scale
        _advance_branches(
            self.kernel_pointer, self.parameters, states, inflow, series, outflow, scale, end_rows, is_chained
        )
        return arrays[-1][..., : self.member_count]

    def _load_kernel(self, reducer: OutflowReducer | None = None) -> tuple[Any, int]:
        component_class: type = type(self)
        with _COMPILATION_LOCK:
            return _compile_kernel(component_class, self.lane_count, reducer)

    def _prepare_arrays(self, inflow: np.ndarray, forcing: Forcing) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the results of `_prepare_inputs`, and an array for the outflow."""
        inflow, series = self._prepare_inputs(inflow, forcing)
        return inflow, series, _allocate_aligned((*series.shape[:-1], self._padded_member_count))

    def _prepare_inputs(self, inflow: np.ndarray, forcing: Forcing) -> tuple[np.ndarray, np.ndarray]:
        """Return `inflow` and the series of `forcing` in the form that kernels take."""
        series = self.select_forcing(forcing)
        step_shape = series.shape[:-1]
        if inflow.shape not in ((*step_shape, 1), (*step_shape, self.member_count)):
            raise ValueError(f"inflow {inflow.shape} does not match forcing {step_shape}, {self.member_count} members")
        if inflow.shape[-1] != 1:
            inflow = self._pad_members(inflow)
        return to_kernel_array(inflow), to_kernel_array(series)

    def _pad_members(self, values: np.ndarray) -> np.ndarray:
        """Repeat the last member of `values`, on its last axis, to fill the last block."""
        if self._padded_member_count == self.member_count:
            return values
        return values.take(np.arange(self._padded_member_count), axis=-1, mode="clip")

    def _copy_padded(self, values: np.ndarray) -> np.ndarray:
        return np.array(self._pad_members(values), float, order="C")


def select_lane_count(member_count: int, max_lane_count: int | None = None) -> int:
    """Return the lane count of a `CompiledComponent` with these arguments."""
    if max_lane_count is None:
        return 1 if member_count <= _MAX_SCALAR_MEMBER_COUNT else get_block_width()
    return min(max_lane_count, get_block_width())


def to_kernel_array(array: np.ndarray) -> np.ndarray:
    """Return `array` as C-ordered, writable float64. Any other type would compile each kernel once more."""
    return np.array(array, float, order="C", copy=None if array.flags.writeable else True)


def _allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return an empty array. A large one starts on a cache line, so that two blocks never write to the same line."""
    size = math.prod(shape)
    if size < _MIN_ALIGNED_VALUE_COUNT:
        return np.empty(shape)
    buffer = np.empty(size + _CACHE_LINE_BYTE_COUNT // 8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTE_COUNT // 8
    return buffer[start : start + size].reshape(shape)


def _get_matrix_type() -> Any:
    return types.Array(types.float64, 2, "C")


def _get_kernel_signature() -> Any:
    return types.none(types.float64, *[_get_matrix_type()] * 6, types.float64, types.intp, types.intp)


@cache
def _compile_kernel(
    component_class: type[CompiledComponent], lane_count: int, reducer: OutflowReducer | None
) -> tuple[Any, int]:
    """Compile a kernel, or load it from numba's cache, whose key includes the processor. Return it and its address."""
    # numba names the machine code and its cache file after the function, and hashes its closure.
    parts: list[Any] = [component_class, reducer] if reducer else [component_class]
    digest = hashlib.sha256(b"".join(Path(inspect.getfile(part)).read_bytes() for part in parts)).hexdigest()[:4]
    name = "_".join([*(part.__name__.strip("_") for part in parts), str(lane_count), digest])
    _KERNEL_PARTS[name] = component_class, lane_count, reducer

    def advance_members(
        step_h: float,
        parameters: np.ndarray,
        state: np.ndarray,
        inflow: np.ndarray,
        forcing: np.ndarray,
        observations: np.ndarray,
        output: np.ndarray,
        output_scale: float,
        first_member: int,
        end_member: int,
    ) -> None:
        arrays = parameters, state, inflow, forcing, observations, output
        _emit_blocks(name, step_h, arrays, output_scale, first_member, end_member)

    advance_members.__qualname__ = name
    dispatcher: Any = kernel(advance_members)
    signature = _get_kernel_signature()
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    compiled = dispatcher.overloads[signature.args]
    return dispatcher, compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@partial(intrinsic, prefer_literal=True)
def _emit_blocks(typing: Any, name: Any, step_h: Any, arrays: Any, scale: Any, first: Any, end: Any) -> Any:
    """Emit the loops over chunks of steps and over blocks of members, around the component's `emit_steps`."""
    component_class, block_width, reducer = _KERNEL_PARTS[name.literal_value]
    register_width = min(block_width, get_register_width())

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, step_h, arrays, output_scale, first_member, end_member = values
        index = cgutils.intp_t
        builder.function.attributes.alignstack = _CACHE_LINE_BYTE_COUNT  # or spilled registers would straddle lines
        builder.function.attributes.add("noinline")  # into the wrapper that Python calls

        def build_matrix(data: Any, row_length: Any) -> Matrix:
            return Matrix(builder, data, row_length, block_width // register_width, register_width)

        structs = [
            context.make_helper(builder, _get_matrix_type(), array) for array in cgutils.unpack_tuple(builder, arrays)
        ]
        shapes = [cgutils.unpack_tuple(builder, struct.shape) for struct in structs]
        parameters, state, inflow, forcing, observations, output = (
            build_matrix(struct.data, shape[1]) for struct, shape in zip(structs, shapes, strict=True)
        )
        _, state_row_count, _, step_count, *_ = (shape[0] for shape in shapes)
        is_inflow_shared = builder.icmp_signed("==", inflow.row_length, index(1))
        byte_count = builder.mul(builder.add(state_row_count, index(CHUNK_STEP_COUNT)), index(8 * block_width))
        memory = context.nrt.meminfo_alloc_aligned(builder, byte_count, _CACHE_LINE_BYTE_COUNT)
        scratch = build_matrix(builder.bitcast(context.nrt.meminfo_data(builder, memory), state.data.type), block_width)

        with (
            cgutils.for_range_slice(builder, index(0), step_count, index(CHUNK_STEP_COUNT)) as (first_step, _),
            cgutils.for_range_slice(builder, first_member, end_member, index(block_width)) as (member, _),
        ):
            remaining_count = builder.sub(step_count, first_step)
            is_last_chunk = builder.icmp_signed("<", remaining_count, index(CHUNK_STEP_COUNT))
            block = Block(
                builder=builder,
                step_h=scratch.broadcast_scalar(step_h),
                step_count=builder.select(is_last_chunk, remaining_count, index(CHUNK_STEP_COUNT)),
                parameters=parameters.slice_from(0, member),
                state=scratch,
                state_row_count=state_row_count,
                inflow=inflow.slice_from(first_step, builder.select(is_inflow_shared, index(0), member)),
                is_inflow_shared=is_inflow_shared,
                forcing=forcing.slice_from(first_step),
                output=output.slice_from(0 if reducer else first_step, member),
                output_scale=scratch.broadcast_scalar(output_scale),
                reducer=reducer,
                observations=observations.slice_from(first_step),
            )
            block_state = state.slice_from(0, member)
            scratch.copy_rows(block_state, state_row_count)
            queue_row = component_class.emit_steps(block)
            block_state.copy_rows(scratch, queue_row)
            queue = scratch.slice_from(queue_row).slice_from(block.step_count)
            block_state.slice_from(queue_row).copy_rows(queue, builder.sub(state_row_count, index(queue_row)))
        context.nrt.decref(builder, types.MemInfoPointer(types.voidptr), memory)
        return context.get_dummy_value()

    return types.none(name, step_h, arrays, scale, first, end), lower


@intrinsic
def call_kernel(
    typing: Any, pointer: Any, parameters: Any, state: Any, inflow: Any, forcing: Any, outflow: Any, output_scale: Any
) -> Any:
    """Advance `state` through the steps of `forcing`, and fill the (step, member) `outflow`, times `output_scale`.

    Only compiled code can call it. `pointer` is a `KernelPointer`. `parameters` and `state` are (row, member), in whole
    blocks. `inflow` is (step, member) or (step, 1), and `forcing` is (step, series).
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, parameters, state, inflow, forcing, outflow, output_scale = values
        address, step_h = cgutils.unpack_tuple(builder, pointer)
        member_count = builder.extract_value(context.make_helper(builder, _get_matrix_type(), state).shape, 1)
        arrays = parameters, state, inflow, forcing, forcing, outflow
        arguments = step_h, *arrays, output_scale, cgutils.intp_t(0), member_count
        convention = context.call_conv
        callee = types.none, _get_kernel_signature().args
        function = builder.inttoptr(address, convention.get_function_type(*callee).as_pointer())
        status, result = convention.call_function(builder, function, *callee, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    return types.none(pointer, *[_get_matrix_type()] * 5, types.float64), lower


@kernel
def _advance_branches(
    pointer: KernelPointer,
    parameters: np.ndarray,
    states: np.ndarray,
    inflow: np.ndarray,
    forcing: np.ndarray,
    outflow: np.ndarray,
    output_scale: float,
    end_rows: np.ndarray,
    is_chained: bool,
) -> None:
    """Advance each branch's (row, member) `states` through its steps, which end at its entry of `end_rows`.

    If `is_chained`, each branch but the first starts from the final state of the one before it.
    """
    branch_count, row_count, member_count = states.shape
    first_row = 0
    for branch in range(branch_count):
        state = states[branch]
        if is_chained and branch > 0:
            for row in range(row_count):
                for member in range(member_count):
                    state[row, member] = states[branch - 1, row, member]
        rows = slice(first_row, end_rows[branch])
        call_kernel(pointer, parameters, state, inflow[rows], forcing[rows], outflow[rows], output_scale)
        first_row = end_rows[branch]
