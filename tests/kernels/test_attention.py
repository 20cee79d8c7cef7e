"""The attention kernel against NumPy, in every build that this CPU can run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_pool.kernels.calls import Kernels, Norm, Sequences
from prefill_pool.models.attention import Window
from prefill_pool.models.kernel_decoder import sequence_inputs


class Cache:
    """It starts full of NaN, as a failed request may leave it."""

    def __init__(self, variant, heads, kv_heads, size, norms=(), threads=1, blocks=40):
        self._kernels, self._shape = Kernels(variant[0], threads), (heads, size)
        self._attention = self._kernels.attention(heads, kv_heads, size, variant[1], norms)
        self._bytes = np.full((blocks, self._kernels.block_bytes(self._attention)), 0xFF, np.uint8)

    def attend(self, windows, qkv, rotation=(), lengths=None):
        sequences = Sequences(**sequence_inputs(windows))
        if lengths is not None:
            sequences = sequences._replace(lengths=np.full(len(qkv), lengths, np.int32))
        y, rotation = np.empty((len(qkv), *self._shape), np.float32), [it.astype("f4") for it in rotation]
        self._kernels.attend(self._attention, qkv.astype("f4"), y, sequences, self._bytes, rotation)
        return y


def exact(qkv, heads, causal, norms=(), rotation=()):
    query, key, value = np.split(qkv, [heads, (heads + qkv.shape[1]) // 2], axis=1)
    if norms:
        pairs = zip((query, key), norms, strict=True)
        query, key = (x / np.sqrt((x**2).mean(-1, keepdims=True) + norm.epsilon) * norm.gain for x, norm in pairs)
    if rotation:
        (cos, sin), half = (it[:, None] for it in rotation), qkv.shape[2] // 2
        query, key = (x * cos + np.concatenate([-x[..., half:], x[..., :half]], -1) * sin for x in (query, key))
    key, value = (np.repeat(x, heads // x.shape[1], axis=1).swapaxes(0, 1) for x in (key, value))
    scores = query.swapaxes(0, 1) @ key.swapaxes(1, 2) / np.sqrt(qkv.shape[2])
    scores[:, np.triu(np.ones(scores.shape[1:], bool), 1) & causal] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ value).swapaxes(0, 1)


SHAPES = st.tuples(st.integers(1, 7), st.integers(1, 2), st.sampled_from([2, 16, 32, 64, 72, 80, 128, 256]))


@settings(max_examples=30)
@given(SHAPES, st.integers(1, 150), st.booleans(), st.booleans(), st.booleans(), st.integers(0, 1000))
def test_attention_equals_numpys_whatever_its_shape(variant, shape, tokens, causal, has_norms, is_rotary, seed):
    (group, kv_heads, size), random = shape, np.random.default_rng(seed)
    heads, qkv = group * kv_heads, random.normal(size=(tokens, (group + 2) * kv_heads, size))
    norms = [Norm("rms", 1e-6, random.normal(1, 0.2, size)) for _ in "qk"] * has_norms
    angles = np.tile(random.uniform(0, 7, (tokens, size // 2)), 2)
    rotation, window = [np.cos(angles), np.sin(angles)] * is_rotary, Window(0, tokens, random.permutation(40)[:5])
    lengths = None if causal else tokens
    got, by_several = (
        Cache(variant, heads, kv_heads, size, norms, threads).attend([window], qkv, rotation, lengths)
        for threads in (1, 3)
    )
    # Rounding is noise, so single errors can be several times the usual one.
    errors, usual = got - exact(qkv, heads, causal, norms, rotation), 1e-3 if variant[1] == 16 else 0.03
    assert np.sqrt((errors**2).mean()) < usual and abs(errors).max() < 6 * usual
    np.testing.assert_array_equal(by_several, got)


@settings(max_examples=20)
@given(SHAPES, st.integers(0, 2), st.lists(st.tuples(st.integers(0, 70), st.integers(1, 40)), min_size=1, max_size=6))
def test_neither_chunks_nor_neighbours_nor_a_shared_prefix_change_a_bit(variant, shape, shared_blocks, spans):
    (group, kv_heads, size), random, shared = shape, np.random.default_rng(0), 32 * shared_blocks
    prefix, *tails = (random.normal(size=(count, (group + 2) * kv_heads, size)) for count in [shared, *map(sum, spans)])
    cache, windows, chunks, wanted = Cache(variant, group * kv_heads, kv_heads, size, threads=2), [], [], []
    for index, ((before, count), tail) in enumerate(zip(spans, tails, strict=True)):
        qkv, start = np.concatenate([prefix, tail]), shared + before
        wanted.append(cache.attend([Window(0, len(qkv), range(30, 40))], qkv)[start:])
        blocks = [*range(shared_blocks), *range(2 + 4 * index, 6 + 4 * index)]
        if start:
            cache.attend([Window(0, start, blocks)], qkv[:start])
        windows.append(Window(start, start + count, blocks))
        chunks.append(qkv[start:])
    np.testing.assert_array_equal(cache.attend(windows, np.concatenate(chunks)), np.concatenate(wanted))


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize("tokens", [1, 24, 33, 30_000])
def test_no_sum_overflows_where_all_values_are_equal_and_count_alike(variant, size, tokens):
    qkv = np.zeros((tokens, 3, 2))
    qkv[:, 2] = size, -size
    cache, blocks = Cache(variant, 1, 1, 2, blocks=tokens // 32 + 1), range(tokens // 32 + 1)
    cache.attend([Window(0, tokens, blocks)], qkv, lengths=1)
    np.testing.assert_allclose(cache.attend([Window(tokens - 1, tokens, blocks)], qkv[-1:])[0], qkv[:1, 2], rtol=0.01)


def test_huge_scores_pick_one_token(variant):
    qkv = np.random.default_rng(0).normal(size=(40, 3, 64))
    qkv[:, 0] = qkv[:, 1] = 1e6 * qkv[:, 1]
    got = Cache(variant, 1, 1, 64).attend([Window(0, 40, [0, 1])], qkv, lengths=40)
    np.testing.assert_allclose(got[:, 0], qkv[:, 2], atol=2e-3)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize(("part", "sound"), [(0, [1, 0, 1]), (1, [1, 0, 0]), (2, [1, 0, 0])])
def test_a_value_that_is_not_finite_spoils_just_the_tokens_that_see_it(variant, fault, part, sound):
    qkv = np.ones((3, 3, 64))
    qkv[1, part, 9] = fault
    assert np.isfinite(Cache(variant, 1, 1, 64).attend([Window(0, 3, [0])], qkv)).all((1, 2)).tolist() == sound
