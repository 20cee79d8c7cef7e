"""A linear probe: a ridge regression from a picture's vector to the model's log-probability of each choice."""

import numpy as np
from numpy.typing import NDArray

from .audit import Floats

Matrix = NDArray[np.float32]

MAX_CHOICES = 32  # A few hundred answers cannot teach more.
_RIDGES = np.geomspace(0.03, 30, 7)  # as multiples of a centred vector's squared length
_TEXT_WEIGHTS = (0, 0.03, 0.15)  # the same, of the texts' scores
_LEAST_LOG_PROBABILITY = -6  # How very unlikely a choice is says nothing more.


class Probe:
    def __init__(self, vectors: Matrix, probabilities: Floats, texts: Matrix) -> None:
        """`texts` are vectors of the question and its choices. Their scores help where few answers are known.

        The ridge and those scores' weight are the ones that predict best for a picture that is left out of the fit.
        """
        vectors, first, copies = np.unique(vectors, axis=0, return_index=True, return_inverse=True)
        shares = probabilities[first] / (probabilities[first].sum(1, keepdims=True) + 1e-30)
        targets = np.log(np.maximum(shares, np.exp(_LEAST_LOG_PROBABILITY)))
        targets -= targets.mean(1, keepdims=True)
        self._centre, self._bias = vectors.mean(0, dtype=float), targets.mean(0)
        centred, targets, count = vectors - self._centre, targets - self._bias, len(vectors)
        length = np.sqrt((centred**2).sum(1).mean()) + 1e-9
        scoring = texts.T / ((centred @ texts.T).std(0) + 1e-9)  # [dimensions, texts]
        best = np.inf
        for weight in _TEXT_WEIGHTS:
            features = np.hstack([centred / length, centred @ scoring * np.sqrt(weight)])
            spreads, axes = np.linalg.eigh(features @ features.T + 1)  # The 1 stands for a bias.
            for ridge in _RIDGES:
                scaled = axes / (spreads + ridge)
                duals = scaled @ (axes.T @ targets)
                errors = duals / (scaled * axes).sum(1, keepdims=True)  # of each picture, were it left out
                if (loss := (errors**2).sum() / count) < best:
                    best, solution = loss, (weight, features, duals, errors)
        weight, features, duals, errors = solution
        of_vector, of_texts = np.split(features.T @ duals, [vectors.shape[1]])
        self._weights = (of_vector / length + scoring @ of_texts * np.sqrt(weight)).astype(np.float32)
        self.held_out = _softmax((targets - errors + self._bias)[copies])  # for each given picture, without its help
        self._bias = self._bias + duals.sum(0) - self._centre @ self._weights

    def predict(self, vectors: Matrix) -> Floats:
        """[pictures, choices]: the probabilities that the model would give."""
        return _softmax(np.einsum("rd,cd->rc", vectors, np.ascontiguousarray(self._weights.T)) + self._bias)


def _softmax(logits: Floats) -> Floats:
    masses = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(masses / masses.sum(1, keepdims=True))
