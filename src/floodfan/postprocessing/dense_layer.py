"""The float32 matrix product of a network's layer, in which each row's result is independent of the other rows.

BLAS is not used, because its last bit for one row can depend on the number of rows and of threads. numba alone keeps no
tile of sums in registers, and is three times as slow.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from floodfan.hydrology.simd import kernel
from floodfan.utils.compilation import cgutils, intrinsic, types

# A tile's sums fill 8 of the 16 registers of AVX2.
_TILE_ROW_COUNT = 4
_TILE_UNIT_COUNT = 16


def multiply_rows(inputs: np.ndarray, layer: np.ndarray) -> np.ndarray:
    """Return the (row, unit) `inputs` @ `layer`[:-1] + `layer`[-1]."""
    row_count, input_count = inputs.shape
    unit_count = layer.shape[1]
    if input_count != len(layer) - 1:
        raise ValueError(f"the shape of inputs, {inputs.shape}, does not match that of layer, {layer.shape}")
    padded_layer = np.zeros((len(layer), unit_count + -unit_count % _TILE_UNIT_COUNT), np.float32)
    padded_layer[:, :unit_count] = layer
    outputs = np.empty((row_count, padded_layer.shape[1]), np.float32)
    _multiply_tiles(np.require(inputs, np.float32, ["C", "W"]), padded_layer, outputs)
    return outputs[:, :unit_count]


@kernel
def _multiply_tiles(inputs: np.ndarray, layer: np.ndarray, outputs: np.ndarray) -> None:
    for first_row in range(0, len(inputs), _TILE_ROW_COUNT):
        for first_unit in range(0, layer.shape[1], _TILE_UNIT_COUNT):
            _multiply_tile(inputs, layer, outputs, first_row, first_unit)


@intrinsic
def _multiply_tile(typing: Any, inputs: Any, layer: Any, outputs: Any, first_row: Any, first_unit: Any) -> Any:
    """Fill one tile of `outputs`. A tile that extends beyond the last row repeats that row."""
    vector = ir.VectorType(ir.FloatType(), _TILE_UNIT_COUNT)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        matrix_type = signature.args[0]
        input_array, layer_array, output_array = (
            context.make_array(matrix_type)(context, builder, value) for value in values[:3]
        )

        def get_pointer(array: Any, row: Any, column: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, matrix_type, array, [row, column])

        def get_unit_pointer(array: Any, row: Any) -> Any:
            return builder.bitcast(get_pointer(array, row, values[4]), vector.as_pointer())

        row_count, input_count = cgutils.unpack_tuple(builder, input_array.shape)
        rows = [values[3]]
        for offset in range(1, _TILE_ROW_COUNT):
            row = builder.add(values[3], cgutils.intp_t(offset))
            rows.append(builder.select(builder.icmp_signed("<", row, row_count), row, rows[-1]))
        bias = builder.load(get_unit_pointer(layer_array, input_count), align=4)
        sums = [cgutils.alloca_once_value(builder, bias) for _ in rows]
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{vector.count}f32"
        )
        with cgutils.for_range(builder, input_count) as loop:
            weights = builder.load(get_unit_pointer(layer_array, loop.index), align=4)
            for row, total in zip(rows, sums, strict=True):
                value = builder.load(get_pointer(input_array, row, loop.index))
                first_lane = builder.insert_element(vector(None), value, cgutils.int32_t(0))
                lanes = builder.shuffle_vector(
                    first_lane, first_lane, ir.VectorType(cgutils.int32_t, vector.count)(None)
                )
                builder.store(builder.call(multiply_add, [lanes, weights, builder.load(total)]), total)
        for row, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), get_unit_pointer(output_array, row), align=4)

    matrix = types.Array(types.float32, 2, "C")
    return types.void(matrix, matrix, matrix, types.intp, types.intp), lower
