"""A linear probe: a ridge regression from a picture's vector to the model's probability of each choice.

Log-probabilities would teach it less, since it would spend itself on how very sure the model is.
"""

import numpy as np
from numpy.typing import NDArray

from .audit import Floats

Matrix = NDArray[np.float32]

MAX_CHOICES = 32  # A few hundred answers cannot teach more.
_RIDGES = np.geomspace(0.03, 30, 7)  # as multiples of a centred vector's squared length
_TEXT_WEIGHTS = (0, 0.03, 0.15)  # the same, of the texts' scores
_SHARPNESSES = np.geomspace(1, 16, 13)  # from the regression's outputs to logits


class Probe:
    def __init__(self, vectors: Matrix, probabilities: Floats, texts: Matrix) -> None:
        """`texts` are vectors of the question and its choices. Their scores help where few answers are known.

        The ridge and those scores' weight are the ones that predict best for a picture that is left out of the fit.
        """
        vectors, first, copies = np.unique(vectors, axis=0, return_index=True, return_inverse=True)
        shares = probabilities[first] / (probabilities[first].sum(1, keepdims=True) + 1e-30)
        centre, mean = vectors.mean(0, dtype=float), shares.mean(0)
        centred, targets = vectors - centre, shares - mean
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
                if (loss := (errors**2).sum()) < best:
                    best, solution = loss, (weight, features, duals, errors)
        weight, features, duals, errors = solution
        of_vector, of_texts = np.split(features.T @ duals, [vectors.shape[1]])
        weights, guesses = of_vector / length + scoring @ of_texts * np.sqrt(weight), shares - errors
        sharpness = max(_SHARPNESSES, key=lambda it: np.sum(shares * np.log(_softmax(it * guesses))))
        self.held_out = _softmax(sharpness * guesses[copies])  # for each given picture, without its help
        self._weights = (sharpness * weights).astype(np.float32)
        self._bias = sharpness * (mean + duals.sum(0) - centre @ weights)

    def predict(self, vectors: Matrix) -> Floats:
        """[pictures, choices]: the probabilities that the model would give."""
        return _softmax(np.einsum("rd,cd->rc", vectors, np.ascontiguousarray(self._weights.T)) + self._bias)


def _softmax(logits: Floats) -> Floats:
    masses = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(masses / masses.sum(1, keepdims=True))
