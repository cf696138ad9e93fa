"""Residual multilayer perceptrons, written once for NumPy and for JAX.

Forecasts run them on NumPy. Training passes JAX arrays, from which each function takes its array namespace.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from floodfan.postprocessing.dense_layer import multiply_rows

type Array = Any
"""A NumPy or a JAX array."""

type Weights = dict[str, Array]
"""Layers by name. Each is (input unit + 1, output unit), and its last row is the bias."""

type NamedColumns = dict[str, np.ndarray]

_MIN_DEVIATION = 0.05
_MAX_STANDARDIZED_INPUT = 6


@dataclass(frozen=True, eq=False)
class InputLayout:
    """The names of a network's inputs, in the order of its weights, and their statistics in pre-training."""

    names: tuple[str, ...]
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def from_samples(cls, names: tuple[str, ...], inputs: np.ndarray) -> InputLayout:
        """`inputs` is (..., input)."""
        inputs = inputs.reshape(-1, len(names))
        deviation = np.maximum(inputs.std(0, dtype=float), _MIN_DEVIATION)
        return cls(names, inputs.mean(0, dtype=float).astype(np.float32), deviation.astype(np.float32))

    def stack_columns(self, columns: NamedColumns) -> np.ndarray:
        """Return the standardised (..., input) array of `columns`, which must have exactly these names."""
        if tuple(columns) != self.names:
            raise ValueError(f"the inputs {sorted(set(columns) ^ set(self.names))} or their order do not match")
        return self.standardize(stack_columns(columns))

    def standardize(self, inputs: np.ndarray) -> np.ndarray:
        """A network cannot extrapolate, so an input far beyond its training range counts as the edge of it."""
        return np.clip((inputs - self.mean) / self.deviation, -_MAX_STANDARDIZED_INPUT, _MAX_STANDARDIZED_INPUT)


def stack_columns(columns: NamedColumns) -> np.ndarray:
    """Return the broadcast `columns` as one float32 array, with the columns on the last axis."""
    shape = np.broadcast_shapes(*{values.shape for values in columns.values()})
    stacked = np.empty((len(columns), *shape), np.float32)
    for index, values in enumerate(columns.values()):
        stacked[index] = values
    return np.ascontiguousarray(np.moveaxis(stacked, 0, -1))


def initialize_layer(input_count: int, output_count: int, gain: float, rng: np.random.Generator) -> np.ndarray:
    """Return a layer with normal weights of the standard deviation `gain` / √`input_count`, and no bias."""
    weights = rng.normal(0, gain / np.sqrt(input_count), (input_count, output_count))
    return np.vstack([weights, np.zeros(output_count)]).astype(np.float32)


def initialize_stack(name: str, input_count: int, width: int, depth: int, rng: np.random.Generator) -> Weights:
    """Return the layers of `run_stack`: one from the inputs, and `depth` residual ones."""
    residual_layers = {f"{name}.{index}": initialize_layer(width, width, 0.7, rng) for index in range(depth)}
    return {f"{name}.input": initialize_layer(input_count, width, 1, rng), **residual_layers}


def run_stack(weights: Weights, name: str, inputs: Array, offset: Array = 0) -> Array:
    """Return the (..., unit) activations of the stack `name`. `offset` is added to its first layer."""
    hidden = apply_layer(weights[f"{name}.input"], inputs) + offset
    index = 0
    while (layer := weights.get(f"{name}.{index}")) is not None:
        hidden = hidden + apply_layer(layer, _activate(hidden))
        index += 1
    return _activate(hidden)


def apply_layer(layer: Array, inputs: Array) -> Array:
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = multiply_rows(rows, layer) if isinstance(rows, np.ndarray) else rows @ layer[:-1] + layer[-1]
    return outputs.reshape(*inputs.shape[:-1], layer.shape[1])


def compute_sigmoid(values: Array) -> Array:
    return (1 + values.__array_namespace__().tanh(values / 2)) / 2


def _activate(values: Array) -> Array:
    """SiLU."""
    half = values * 0.5
    return half + half * half.__array_namespace__().tanh(half)
