"""From the model's logits to a token. The options apply in the order that transformers gives them."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from .attention import Floats
from .tasks import SamplingParams

_GREEDY_BELOW = 1e-5  # of the temperature
_ALMOST_ZERO = 1e-300  # It keeps a logarithm finite, and is lost in the rounding of any other draw.


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def softmax(logits: Floats) -> Floats:
    probabilities: Floats = np.exp(logits - logits.max())
    probabilities /= probabilities.sum()
    return probabilities


def penalised(logits: Floats, sampling: SamplingParams, prompt: Collection[int], answer: Sequence[int]) -> Floats:
    """The logits with biases and penalties, in a copy. Only the repetition penalty counts the prompt's tokens too."""
    scores = logits.copy()
    for token_id, bias in sampling.logit_bias:
        scores[token_id] += bias
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.fromiter({*prompt, *answer}, int)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if answer and (sampling.frequency_penalty or sampling.presence_penalty):
        counts = Counter(answer)
        scores[list(counts)] -= sampling.frequency_penalty * np.array([*counts.values()]) + sampling.presence_penalty
    return scores


def truncated(scores: Floats, sampling: SamplingParams) -> NDArray[np.float64]:
    """The scores divided by the temperature, with minus infinity for the tokens that may not be drawn."""
    scaled = np.divide(scores, sampling.temperature, dtype=np.float64)
    if 0 < sampling.top_k < len(scaled):
        scaled[scaled < np.partition(scaled, -sampling.top_k)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        nucleus = _nucleus(scaled, sampling.top_p)
        kept = scaled[nucleus]
        scaled.fill(-np.inf)
        scaled[nucleus] = kept
    if sampling.min_p:
        scaled[scaled < scaled.max() + np.log(sampling.min_p)] = -np.inf
    return scaled


def pick(scores: Floats, sampling: SamplingParams, random: np.random.Generator) -> int:
    if sampling.temperature < _GREEDY_BELOW:
        return int(scores.argmax())
    # Gumbel noise ties the draw to each token, so rounding elsewhere in the vocabulary cannot shift it.
    noisy = truncated(scores, sampling)
    noisy += _gumbel(random, len(scores))
    return int(noisy.argmax())


def _nucleus(scaled: NDArray[np.float64], top_p: float) -> NDArray[np.intp]:
    """The fewest tokens that have this share of the mass."""
    mass = scaled - scaled.max()
    total = np.exp(mass, out=mass).sum()
    # Nearly all tokens are so unlikely that together they cannot fill the other share, and they need no sorting.
    likely = np.flatnonzero(mass >= (1 - top_p) * total / len(mass))
    order = likely[np.argsort(-scaled[likely])]
    return order[: np.searchsorted(np.cumsum(mass[order]), top_p * total) + 1]


def _gumbel(random: np.random.Generator, count: int) -> NDArray[np.float64]:
    """What `random.gumbel` draws, -log(-log(1 - uniform)), but with the logarithms in SIMD and in place."""
    noise = random.random(count)
    np.log(np.subtract(1, noise, out=noise), out=noise)
    np.log(np.subtract(_ALMOST_ZERO, noise, out=noise), out=noise)
    return np.negative(noise, out=noise)
