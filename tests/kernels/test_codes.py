"""Linear layers whose weights are codes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_pool.kernels.calls import Kernels
from prefill_pool.models.int4 import quantised


def weights_of(matrix):
    codes = matrix.codes if matrix.bits == 8 else np.stack([matrix.codes & 15, matrix.codes >> 4], -1)
    groups = codes.reshape(*matrix.scales.shape, 32) - matrix.zeros[..., None].astype(float)
    return (groups * matrix.scales[..., None]).reshape(matrix.shape)


def product(kernels, layer, x):
    kernels.linear(layer, x, y := np.empty((len(x), layer.outputs), np.float32))
    return y


@settings(max_examples=25)
@given(st.integers(0, 99), st.sampled_from([4, 8]), st.integers(1, 70), st.integers(1, 9), st.integers(1, 30))
def test_a_row_gets_the_product_with_the_decoded_weights_whatever_rows_are_beside_it(
    variant, seed, bits, outputs, groups, tokens
):
    random, kernels = np.random.default_rng(seed), Kernels(variant[0], 2)
    matrix = quantised(random.standard_t(3, (outputs, 32 * groups)).astype(np.float32), bits)
    layer, x = kernels.pack(matrix, None, 16), random.standard_normal((tokens, 32 * groups), np.float32)
    together, weights = product(kernels, layer, x), weights_of(matrix)
    bound = 2e-4 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weights, axis=1))
    assert (np.abs(together - x @ weights.T) <= bound).all()
    for count in (1, 2):
        assert product(kernels, layer, x[:count]).tobytes() == together[:count].tobytes()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("inputs", [32, 16384])
def test_no_sum_overflows_where_a_row_points_along_the_weights(variant, bits, inputs):
    kernels, signs = Kernels(variant[0], 1), np.resize(np.float32([1, -1]), inputs)
    x = np.stack([signs, np.ones_like(signs), np.eye(1, inputs, dtype=np.float32)[0], 0 * signs])
    y = product(kernels, kernels.pack(quantised(x, bits), None, 16), x)
    np.testing.assert_allclose(y / inputs, x @ x.T / inputs, atol=0.01)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("is_coded", [False, True])
def test_a_layer_as_wide_as_a_large_models_takes_any_number_of_rows(variant, threads, is_coded):
    random, kernels = np.random.default_rng(0), Kernels(variant[0], threads)
    matrix, x = (random.standard_normal((rows, 12288), np.float32) for rows in (3, 170))
    whole = product(kernels, layer := kernels.pack(quantised(matrix, 4) if is_coded else matrix, None, 16), x)
    for count in range(96, len(x), 5):
        assert product(kernels, layer, x[:count]).tobytes() == whole[:count].tobytes()


def test_a_weight_that_is_not_finite_shows_in_the_output(variant):
    (matrix := np.ones((2, 64), np.float32))[0, 40] = np.nan
    with np.errstate(all="ignore"):
        layer = (kernels := Kernels(variant[0], 1)).pack(quantised(matrix, 4), None, 16)
    assert np.isfinite(product(kernels, layer, np.ones((1, 64), np.float32))).tolist() == [[False, True]]


@pytest.mark.parametrize(("bits", "error"), [(4, 0.076), (8, 0.005)])
def test_normal_weights_keep_all_but_a_small_error(bits, error):
    matrix = np.random.default_rng(0).standard_normal((64, 1024), np.float32)
    assert np.linalg.norm(weights_of(quantised(matrix, bits)) - matrix) < error * np.linalg.norm(matrix)
