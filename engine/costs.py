"""What each kind of work takes on a device, measured by doing a little of it."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..media.items import open_item
from ..models.attention import Window
from ..models.registry import EmbeddingModel, Model
from .devices import Device
from .encoder import Encoder
from .language_model import LanguageModel
from .tasks import Span

_PROMPT_TOKENS, _SEQUENCES = 256, 16
_MAX_TRIALS, _ENOUGH_S = 5, 0.5


class EncoderCosts(NamedTuple):
    start_s: float = 0.0
    item_s: float = 0.0  # to decode a file and cut it into tiles
    token_s: float = 0.0  # of a tile, since some families' tiles differ in size


class DecoderCosts(NamedTuple):
    start_s: float = 0.0
    step_s: float = 0.0  # of a forward pass, however few tokens it has
    prefill_token_s: float = 0.0
    decode_token_s: float = 0.0


def measure_encoder(model: Model | EmbeddingModel, device: Device, items: Iterable[tuple[Span, bytes]]) -> EncoderCosts:
    """Times the encoder on the first of `items` that decodes. Nothing is stored."""
    encoder = Encoder(model, device)
    for span, data in items:
        began_s = time.monotonic()
        try:
            tile, *_ = model.family.tiles(open_item(data, span.name, span.tiling), span.tiling)
        except RequestError:
            continue
        item_s, tokens = time.monotonic() - began_s, span.layout.tile_tokens
        break
    else:
        tile, item_s = model.family.blank_tile(), 0.0
        tokens = len(encoder.encode(tile))
    first_s = _seconds(encoder.warm_up)
    tile_s = _typical_seconds(lambda: encoder.encode(tile))
    return EncoderCosts(max(0, first_s - tile_s), item_s, tile_s / tokens)


def measure_decoder(model: Model, device: Device, settings: Settings) -> DecoderCosts:
    began_s = time.monotonic()
    with model.weights.shedding():  # The user's KV cache may be too small for the trial.
        decoder = LanguageModel(model, device, settings.model_copy(update={"kv_cache_bytes": None}))
    start_s = time.monotonic() - began_s
    prompt_blocks = math.ceil(_PROMPT_TOKENS / decoder.backend.block_size)
    prefix, end = list(range(prompt_blocks)), prompt_blocks * decoder.backend.block_size
    positions = model.family.decoder.config.rope_scaling.positions(end + 1, [])

    def step_s(windows: list[Window]) -> float:
        tokens = np.concatenate([np.arange(window.start, window.end) for window in windows])
        embeddings, rows = decoder.embed([0] * len(tokens)), list(range(len(windows)))
        return _typical_seconds(lambda: decoder.logits(decoder.forward(embeddings, positions[tokens], windows, rows)))

    prefill_s = step_s([Window(0, end, prefix)])
    sequences = [Window(end, end + 1, [*prefix, prompt_blocks + index]) for index in range(_SEQUENCES)]
    one_s, many_s = step_s(sequences[:1]), step_s(sequences)
    prefill_token_s = max(0, prefill_s - one_s) / (end - 1)
    decode_token_s = max(prefill_token_s, (many_s - one_s) / (_SEQUENCES - 1))
    return DecoderCosts(start_s, max(0, one_s - decode_token_s), prefill_token_s, decode_token_s)


def _typical_seconds(work: Callable[[], object]) -> float:
    """The median of two trials or more, since the first of a new shape also builds kernels."""
    trials = [_seconds(work)]
    while len(trials) < 2 or (len(trials) < _MAX_TRIALS and sum(trials) < _ENOUGH_S):
        trials.append(_seconds(work))
    return statistics.median_low(trials)


def _seconds(work: Callable[[], object]) -> float:
    began_s = time.monotonic()
    work()
    return time.monotonic() - began_s
