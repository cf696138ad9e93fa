import numpy as np
import pytest

from floodfan.postprocessing.network import InputLayout, apply_layer, initialize_layer

LAYOUT = InputLayout(("rain", "flow"), mean=np.array([1.0, 10]), deviation=np.array([2.0, 5]))


@pytest.mark.parametrize("input_count", [1, 3, 4, 9, 130])
def test_layer_equals_matrix_product(input_count):
    rng = np.random.default_rng(input_count)
    layer = rng.standard_normal((input_count + 1, 7), np.float32)
    inputs = rng.standard_normal((2, 3, input_count))
    np.testing.assert_allclose(apply_layer(layer, inputs), inputs @ layer[:-1] + layer[-1], atol=1e-4)


def test_layer_rejects_wrong_input_count():
    with pytest.raises(ValueError, match="shape"):
        apply_layer(initialize_layer(5, 2, 1, np.random.default_rng(1)), np.ones((1, 4)))


def test_inputs_are_standardized_and_clipped():
    inputs = LAYOUT.stack_columns({"rain": np.array([3.0, 1e9]), "flow": np.array(0.0)})
    np.testing.assert_array_equal(inputs, [[1, -2], [6, -2]])


@pytest.mark.parametrize("names", [("flow", "rain"), ("rain", "level"), ("rain",)])
def test_other_input_names_are_rejected(names):
    with pytest.raises(ValueError, match="inputs"):
        LAYOUT.stack_columns(dict.fromkeys(names, np.zeros(1)))


@pytest.mark.parametrize("unit_count", [1, 16, 43])
@pytest.mark.parametrize("row_count", [0, 1, 4, 11])
def test_each_row_of_layer_is_independent_of_other_rows(row_count, unit_count):
    rng = np.random.default_rng(1)
    layer = rng.standard_normal((21, unit_count), np.float32)
    inputs = rng.standard_normal((13, 20), np.float32)
    outputs = apply_layer(layer, inputs[2:][:row_count])
    np.testing.assert_array_equal(outputs, apply_layer(layer, inputs)[2:][:row_count])
    np.testing.assert_allclose(outputs, inputs[2:][:row_count] @ layer[:-1] + layer[-1], atol=1e-4)
