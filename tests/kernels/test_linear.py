"""The linear kernel against NumPy, in every build that this CPU can run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_pool.kernels.calls import MAX_INPUTS, Kernels, Norm


def product(kernels, layer, x, residual=None):
    y = np.full((len(x), layer.outputs), np.nan, np.float32) if residual is None else residual.copy()
    kernels.linear(layer, np.ascontiguousarray(x, np.float32), y, adds=residual is not None)
    return y


def normalised(x, norm):
    if not norm:
        return x
    x = x - x.mean(1, keepdims=True) * (norm.kind == "layer")
    return x / np.sqrt((x**2).mean(1, keepdims=True) + norm.epsilon) * norm.gain


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


@settings(max_examples=40)
@given(
    st.sampled_from([1, 2, 5, 7, 12, 13, 49, 150, 300]),
    st.integers(2, 130) | st.sampled_from([256, 577, 1536]),
    st.integers(1, 100),
    st.sampled_from([None, "layer", "rms"]),
    st.sampled_from([None, "gelu", "gated_silu"]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_a_layer_equals_numpys_whatever_its_shape(variant, rows, inputs, outputs, norm_kind, activation, adds, seed):
    (build, bits), random = variant, np.random.default_rng(seed)
    columns = outputs * (2 if activation == "gated_silu" else 1)
    x, matrix = random.normal(1, 2, (rows, inputs)), random.normal(0, inputs**-0.5, (columns, inputs))
    bias, residual = random.normal(size=columns), random.normal(size=(rows, outputs)).astype("f4") if adds else None
    norm = norm_kind and Norm(norm_kind, 1e-5, random.normal(1, 0.2, inputs), random.normal(size=inputs))

    normal = normalised(x, norm)
    wanted = (normal + (norm.shift if norm else 0)) @ matrix.T + bias
    bound = np.outer(*(np.linalg.norm(it, axis=1) for it in (normal, matrix)))
    bound = bound * (2e-4 if bits == 16 else 0.07 / np.sqrt(inputs)) + 1e-4
    if activation == "gelu":
        wanted, bound = wanted * sigmoid(np.sqrt(8 / np.pi) * (wanted + 0.044715 * wanted**3)), 1.2 * bound
    elif activation:
        (gate, gated), bounds = np.hsplit(wanted, 2), np.hsplit(bound, 2)
        wanted, bound = gate * sigmoid(gate) * gated, 1.2 * (bounds[0] * abs(gated) + bounds[1] * abs(gate)) + 1e-3

    alone, several = Kernels(build, 1), Kernels(build, 3)
    layer = alone.pack(matrix, bias, bits, norm, activation)
    got = product(alone, layer, x, residual)
    assert np.all(abs(got - wanted - (residual if adds else 0)) <= bound)
    # Neither the threads nor the other rows change a bit.
    np.testing.assert_array_equal(product(several, layer, x, residual), got)
    np.testing.assert_array_equal(product(alone, layer, x[-1:], residual[-1:] if adds else None), got[-1:])


@pytest.mark.parametrize("inputs", [1, 2, 3, 64, 4097, MAX_INPUTS])
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_no_sum_overflows_where_a_row_and_a_column_are_parallel(variant, inputs, size):
    (build, bits), random = variant, np.random.default_rng(0)
    shapes = [np.ones(inputs), random.choice([-1, 1], inputs), np.eye(1, inputs)[0], random.normal(size=inputs) ** 5]
    matrix = np.array([*shapes, *(-shape for shape in shapes), np.zeros(inputs)], np.float64)
    kernels = Kernels(build, 1)
    got, lengths = product(kernels, kernels.pack(matrix, None, bits), matrix * size), np.linalg.norm(matrix, axis=1)
    assert np.all(abs(got / size - matrix @ matrix.T) <= np.outer(lengths, lengths) * (0.01 if bits == 16 else 0.03))


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("norm", [None, Norm("rms", 1e-6, np.ones(70))])
@pytest.mark.parametrize("activation", [None, "gelu", "gated_silu"])
def test_a_value_out_of_range_spoils_its_own_row_visibly_and_no_other(variant, fault, norm, activation):
    kernels, x = Kernels(variant[0], 1), np.ones((3, 70))
    x[1, 37] = fault
    got = product(kernels, kernels.pack(np.ones((6, 70)), None, variant[1], norm, activation), x)
    assert np.isfinite(got).all(1).tolist() == [True, False, True]


def test_a_layer_too_wide_for_the_proof_is_refused(variant):
    with pytest.raises(ValueError, match="at most"):
        Kernels(variant[0], 1).pack(np.ones((1, MAX_INPUTS + 1)), None, variant[1])
