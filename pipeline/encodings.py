"""The route that only encodes: its response, and the limit on its size."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..configs.errors import RequestError
from ..engine.tasks import Encoded, Outcome, Task
from ..models.family import Family
from .bodies import EncodeBody
from .responses import Json, pool_report

MAX_RESPONSE_BYTES = 256 << 20  # of its embeddings, in base64


def encode_response(
    body: EncodeBody, tasks: Sequence[Task], outcomes: Sequence[Outcome], family: Family, as_arrays: bool
) -> Json:
    """Each embedding is [tokens, width] in the prompt's order. Qwen3-VL's deep features follow its main ones."""
    data = []
    for index, (part, task, outcome) in enumerate(zip(body.input, tasks, outcomes, strict=True)):
        assert isinstance(outcome.output, Encoded)
        [span] = task.prompt.spans
        entry = {"index": index, "hash": span.digest, "size": [*span.layout.size]}
        entry |= family.decoder_inputs(part.kind, span.layout)
        if outcome.output.embedding is not None:
            embedding = outcome.output.embedding.astype(np.float32)
            entry["embedding"] = embedding if as_arrays else _npy_in_base64(embedding)
        data.append(entry)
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
