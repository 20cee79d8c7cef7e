"""From the model's logits to a token. The options apply in the order that transformers gives them."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from .attention import Floats
from .tasks import Sampling

_GREEDY_BELOW = 1e-5  # of the temperature


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def penalised(logits: Floats, sampling: Sampling, prompt: Collection[int], answer: Sequence[int]) -> Floats:
    """A copy. The repetition penalty counts the prompt's tokens too, and the other two only the answer's."""
    scores = logits.copy()
    for token_id, bias in sampling.logit_bias:
        scores[token_id] += bias
    if (penalty := sampling.repetition_penalty) != 1:
        seen = list({*prompt, *answer})
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if answer and (sampling.frequency_penalty or sampling.presence_penalty):
        counts = Counter(answer)
        scores[list(counts)] -= sampling.frequency_penalty * np.array([*counts.values()]) + sampling.presence_penalty
    return scores


def truncated(scores: Floats, sampling: Sampling) -> NDArray[np.float64]:
    """Divided by the temperature, with minus infinity for the tokens that may not be drawn."""
    scaled = scores.astype(np.float64) / sampling.temperature
    if 0 < sampling.top_k < len(scaled):
        scaled[scaled < np.partition(scaled, -sampling.top_k)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        order = np.argsort(-scaled)
        mass = np.cumsum(np.exp(scaled[order] - scaled.max()))
        scaled[order[np.searchsorted(mass, sampling.top_p * mass[-1]) + 1 :]] = -np.inf
    if sampling.min_p:
        scaled[scaled < scaled.max() + np.log(sampling.min_p)] = -np.inf
    return scaled


def pick(scores: Floats, sampling: Sampling, random: np.random.Generator) -> int:
    if sampling.temperature < _GREEDY_BELOW:
        return int(scores.argmax())
    # Gumbel noise ties the draw to each token, so rounding elsewhere in the vocabulary cannot shift it.
    return int((truncated(scores, sampling) + random.gumbel(size=len(scores))).argmax())
