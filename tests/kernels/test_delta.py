"""The delta rule, against its definition token by token in double precision."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_pool.kernels.calls import DeltaNet, Kernels, Segment
from prefill_pool.models.delta_rule import recur_in_chunks, state_floats

OFFSET = 64  # floats of another layer, before this one's


def silu(x):
    return x / (1 + np.exp(-x))


def by_definition(net, projected, gates):
    heads, channels = net.value_heads, net.taps.shape[1]
    padded, state, y = np.pad(projected[:, :channels].astype(float), ((3, 0), (0, 0))), np.zeros((heads, 128, 128)), []
    for token, (writing, timing) in enumerate(gates.reshape(-1, 2, heads).astype(float)):
        mixed = silu((padded[token : token + 4] * net.taps).sum(0)).reshape(-1, 128)
        unit = mixed / np.sqrt((mixed**2).sum(1, keepdims=True) + 1e-6)
        query, key = np.split(np.repeat(unit[: 2 * net.key_heads], heads // net.key_heads, axis=0), 2)
        state *= np.exp(-net.decay_rates * np.logaddexp(0, timing + net.time_biases))[:, None, None]
        change = (mixed[-heads:] - np.einsum("hk,hkv->hv", key, state)) / (1 + np.exp(-writing))[:, None]
        state += key[:, :, None] * change[:, None]
        read = np.einsum("hk,hkv->hv", query, state) / 128**0.5
        read *= net.gain / np.sqrt((read**2).mean(1, keepdims=True) + net.epsilon)
        y.append(read.ravel() * silu(projected[token, channels:]))
    return np.array(y)


def sample(seed, key_heads, group, tokens):
    random, heads = np.random.default_rng(seed), key_heads * group

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    channels, rates = (2 * key_heads + heads) * 128, np.exp(3 * normal(heads) - 1)
    net = DeltaNet(key_heads, heads, 1e-6, OFFSET, normal(4, channels) / 2, rates, normal(heads), normal(128))
    return net, normal(tokens, channels + heads * 128), 3 * normal(tokens, 2 * heads)


def new_state(net):
    return np.full(OFFSET + state_floats(net.key_heads, net.value_heads), np.nan, np.float32)


def on_kernels(build, threads):
    def recur(net, projected, gates, segments):
        kernels, y = Kernels(build, threads), np.empty((len(projected), net.value_heads * 128), np.float32)
        kernels.recur(kernels.delta(net), projected.copy(), gates, y, segments)
        return y

    return recur


@settings(max_examples=12)
@given(st.integers(0, 99), st.integers(1, 2), st.integers(1, 2), st.sets(st.integers(1, 90), min_size=1, max_size=4))
def test_no_bit_depends_on_where_chunks_end_or_on_the_threads(variant, seed, key_heads, group, ends):
    if variant[1] == 8:
        return  # The rule is in floats, so each build needs only one turn.
    net, projected, gates = sample(seed, key_heads, group, tokens := max(ends))
    whole = on_kernels(variant[0], 1)(net, projected, gates, [Segment(tokens, None, final := new_state(net))])
    np.testing.assert_allclose(whole, by_definition(net, projected, gates), atol=2e-3, rtol=2e-3)

    recur, state = on_kernels(variant[0], 3), new_state(net)
    in_calls = [
        recur(net, projected[start:end], gates[start:end], [Segment(end - start, state if start else None, state)])
        for start, end in pairwise([0, *sorted(ends)])
    ]
    states = [None, *(new_state(net) for _ in ends)]
    in_segments = recur(net, projected, gates, [*map(Segment, sorted(ends), states, states[1:])])
    for y, last in ((np.concatenate(in_calls), state), (in_segments, states[-1])):
        assert y.tobytes() == whole.tobytes() and last.tobytes() == final.tobytes()
    assert np.isnan(final[:OFFSET]).all()


@pytest.mark.parametrize("ends", [[150], [1, 2, 70, 150]])
def test_the_chunked_form_gives_the_same_outputs_and_states(variant, ends):
    net, projected, gates = sample(0, 2, 2, 150)
    states, final = [None, *(new_state(net) for _ in ends)], new_state(net)
    y = recur_in_chunks(net, projected, gates, [*map(Segment, ends, states, states[1:])])
    np.testing.assert_allclose(y, by_definition(net, projected, gates), atol=2e-3, rtol=2e-3)
    on_kernels(variant[0], 1)(net, projected, gates, [Segment(150, None, final)])
    np.testing.assert_allclose(states[-1], final, atol=1e-4)
