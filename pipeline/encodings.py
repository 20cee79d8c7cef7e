"""The route that only encodes: a task for each item, and what comes back as arrays or as a response."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..configs.errors import RequestError
from ..engine.tasks import Encoded, Outcome, Task
from ..models.family import Family
from ..models.layout import Kind
from .bodies import EncodeBody
from .responses import Json, pool_report

MAX_RESPONSE_BYTES = 256 << 20  # of its embeddings, in base64


@dataclass(frozen=True)
class Encoding:
    """One picture or video, as the model's decoder takes it."""

    hash: str
    kind: Kind
    size: tuple[int, int]  # the width and height in pixels that it was resized to
    tiles: int
    encoded: int  # of its tiles, those that no cache had
    # [tokens, width] in the prompt's order, or None without `return_embeddings`.
    # A row of Qwen3-VL holds the main features, and then the deep ones layer by layer.
    embedding: NDArray[np.float32] | None
    decoder_inputs: dict[str, Any]  # what else the decoder needs, such as `image_grid_thw`, as numbers and lists


def encodings_of(
    body: EncodeBody, tasks: Sequence[Task], outcomes: Sequence[Outcome], family: Family
) -> list[Encoding]:
    encodings = []
    for part, task, outcome in zip(body.input, tasks, outcomes, strict=True):
        assert isinstance(outcome.output, Encoded)
        [span], [sources], stored = task.prompt.spans, outcome.tiles, outcome.output.embedding
        embedding = None if stored is None else stored.astype(np.float32)
        tiles, encoded, inputs = len(sources), sources.count("encoded"), family.decoder_inputs(part.kind, span.layout)
        encodings.append(Encoding(span.digest, part.kind, span.layout.size, tiles, encoded, embedding, inputs))
    return encodings


def encode_response(body: EncodeBody, tasks: Sequence[Task], outcomes: Sequence[Outcome], family: Family) -> Json:
    data = [
        {"index": index, "hash": encoding.hash, "size": [*encoding.size], **encoding.decoder_inputs}
        | ({} if encoding.embedding is None else {"embedding": _npy_in_base64(encoding.embedding)})
        for index, encoding in enumerate(encodings_of(body, tasks, outcomes, family))
    ]
    return {"object": "list", "data": data, "prefill_pool": pool_report(tasks, outcomes)}


def checked_response_bytes(body: EncodeBody, tokens: int, family: Family) -> int:
    """What the embeddings of so many tokens add to a response. Base64 writes three bytes as four."""
    size_bytes = tokens * family.decoder.input_width * np.float32().nbytes * 4 // 3 if body.return_embeddings else 0
    if size_bytes > MAX_RESPONSE_BYTES:
        fault = f"its embeddings would pass the limit of {MAX_RESPONSE_BYTES >> 20} MiB for a response"
        raise RequestError(f"input: {fault}. Send fewer items or frames, or ask for less detail", 413, "too_large")
    return size_bytes


def _npy_in_base64(array: NDArray[np.float32]) -> str:
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getbuffer()).decode()
