"""Which other precisions' embeddings and saved answers a pool may use."""

from typing import get_args

from .settings import Precision, Precisions, Settings, is_int8, needs_kernels

_ALL: tuple[Precision, ...] = get_args(Precision)


def borrowable(settings: Settings, own: Precisions) -> list[Precisions]:
    """The pairs whose work the pool takes for its own, `own` among them. It is empty if the pool borrows nothing.

    `auto` and `int8` each name a family, and an int8 encoder stands in only for another. A pool that runs on OpenVINO's
    kernels alone does not borrow, since it has always shared its KV and its fingerprints with a named precision.
    """
    if settings.precision not in ("auto", "int8") or not any(map(needs_kernels, own)):
        return []
    decoders = [each for each in _ALL if not is_int8(each)]
    encoders = [each for each in _ALL if is_int8(each) == is_int8(own.encoder)]
    pairs = [Precisions(decoder, encoder) for encoder in encoders for decoder in decoders]
    # One device gives both halves the same type, so most saved answers match one of the first few pairs.
    return sorted(pairs, key=lambda pair: pair.decoder != pair.encoder.removeprefix("int8-"))


def borrowable_encoders(settings: Settings, own: Precisions) -> list[Precision]:
    """The other encoder precisions of those pairs, `f32` first."""
    encoders = {pair.encoder for pair in borrowable(settings, own)} - {own.encoder}
    return sorted(encoders, key=lambda each: (not each.endswith("f32"), each))
