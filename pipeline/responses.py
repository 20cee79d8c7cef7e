"""OpenAI response bodies, and what each adds to the stats."""

import base64
import io
import math
import sys
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..configs.errors import RequestError
from ..engine.tasks import Classified, Embedded, Encoded, Generated, Outcome, Sampled, Score, Scored, Task
from ..models.family import Family
from ..models.tokenizer import Tokenizer
from .bodies import ChatBody, EmbeddingsBody, EncodeBody

Json = dict[str, Any]
MAX_RESPONSE_BYTES = 256 << 20  # of its embeddings, in base64


def chat_response(body: ChatBody, task: Task, outcome: Outcome, tokenizer: Tokenizer) -> Json:
    answer, choices = outcome.output, list[Json]()

    def add_choice(content: str, **details: object) -> None:
        choices.append({"index": len(choices), "message": {"role": "assistant", "content": content}, **details})

    if isinstance(answer, Generated):
        length = sum(completion.token_count for completion in answer.completions)
        for completion in answer.completions:
            logprobs = token_logprobs(completion.scored, tokenizer) if body.logprobs else None
            text, reason = completion.text, completion.finish_reason
            if reason == "repetition" and not body.repetition_detection.max_pattern_size:
                # A client that did not ask about loops knows only OpenAI's word for an answer that was cut. A stream
                # has sent the loop already, and log-probabilities go with the whole text.
                text, reason = text if task.streams or body.logprobs else text[: completion.repeats_from], "length"
            loop = {} if completion.repeats_from is None else {"repeats_from": completion.repeats_from}
            add_choice(text, finish_reason=reason, logprobs=logprobs, **loop)
            if completion.reasoning is not None and body.include_reasoning:
                choices[-1]["message"]["reasoning_content"] = completion.reasoning
    else:
        assert body.choices
        if isinstance(answer, Classified):
            shares = list(answer.probabilities)
            totals = [math.log(max(share, sys.float_info.min)) for share in shares]
            length = len(tokenizer.encode_text(body.choices[int(np.argmax(shares))]))
        else:
            assert isinstance(answer, Scored) and isinstance(task.goal, Score)
            shares, totals = choice_probabilities(task.goal.choices, answer.logprobs), list(answer.logprobs)
            length = len(task.goal.choices[int(np.argmax(shares))])
        rows = zip(body.choices, totals, shares, strict=True)
        scores = [{"choice": choice, "logprob": logprob, "prob": share} for choice, logprob, share in rows]
        add_choice(body.choices[int(np.argmax(shares))], finish_reason="stop", logprobs=None, choice_logprobs=scores)
    if body.calling:
        choices = [body.calling.choice(choice, f"{task.id[:20]}{choice['index']:x}x") for choice in choices]
    accounting = _accounting([task], [outcome], length, body.return_token_ids)
    completions, details = answer.completions if isinstance(answer, Generated) else (), dict[str, int]()
    if any(completion.reasoning is not None for completion in completions):
        details["reasoning_tokens"] = sum(completion.reasoning_tokens for completion in completions)
    if body.prediction:
        details |= {
            "accepted_prediction_tokens": sum(completion.accepted_drafts for completion in completions),
            "rejected_prediction_tokens": sum(completion.rejected_drafts for completion in completions),
        }
    accounting["usage"] |= {"completion_tokens_details": details} if details else {}
    return {
        "id": f"chatcmpl-{task.id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "choices": choices,
        **accounting,
    }


def embeddings_response(body: EmbeddingsBody, tasks: Sequence[Task], outcomes: Sequence[Outcome]) -> Json:
    data = []
    for index, outcome in enumerate(outcomes):
        assert isinstance(outcome.output, Embedded)
        vector = outcome.output.vector.astype("<f4")
        embedding = base64.b64encode(vector.tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return {"object": "list", "data": data, **_accounting(tasks, outcomes, 0, body.return_token_ids)}


def error_response(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}


def new_id() -> str:
    return uuid.uuid4().hex


def token_logprobs(tokens: Sequence[Sampled], tokenizer: Tokenizer) -> Json:
    def described(token_id: int, logprob: float) -> Json:
        spelling = tokenizer.token_bytes(token_id)
        return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}

    return {
        "content": [
            described(token.token_id, token.logprob) | {"top_logprobs": [described(*rival) for rival in token.top]}
            for token in tokens
        ]
    }


def choice_probabilities(choices: Sequence[tuple[int, ...]], logprobs: Sequence[float]) -> list[float]:
    """Normalised. Every "10" begins with "1", so each choice's mass is taken out of the nearest one that begins it."""
    masses = dict(zip(choices, np.exp(np.array(logprobs) - max(logprobs)), strict=True))
    own = masses.copy()
    for choice, mass in masses.items():
        beginnings = (choice[:length] for length in range(len(choice) - 1, 0, -1))
        if nearest := next((beginning for beginning in beginnings if beginning in masses), None):
            own[nearest] -= mass
    kept = np.maximum(list(own.values()), 0)
    return [float(share) for share in kept / kept.sum()]


def outcome_counts(outcomes: Sequence[Outcome]) -> Counter[str]:
    counts = Counter({"requests.completed": 1})
    for outcome in outcomes:
        counts.update({f"prompt_tokens.{source}": count for source, count in outcome.tokens.items()})
        counts.update(outcome.counts)
        for sources in outcome.tiles:
            counts.update(f"tiles.{source}" for source in sources)
            counts.update({"items.total": 1, "items.hits": int("encoded" not in sources)})
    return counts


def pool_report(tasks: Sequence[Task], outcomes: Sequence[Outcome]) -> Json:
    """A response's `prefill_pool`."""
    items = [
        {"hash": span.digest, "tiles": len(sources), "encoded": sources.count("encoded"), "size": [*span.layout.size]}
        | ({"pages": span.pages} if span.pages > 1 else {})
        for task, outcome in zip(tasks, outcomes, strict=True)
        for span, sources in zip(task.prompt.spans, outcome.tiles, strict=True)
    ]
    return {"worker": outcomes[0].worker, "chunks": sum(o.chunks for o in outcomes), "items": items}


def _accounting(tasks: Sequence[Task], outcomes: Sequence[Outcome], completion_tokens: int, with_ids: bool) -> Json:
    prompts = [task.prompt.token_ids for task in tasks]
    prompt_tokens = sum(map(len, prompts))
    return {
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": prompt_tokens - sum(o.tokens["computed"] for o in outcomes)},
        },
        "prefill_pool": pool_report(tasks, outcomes),
        **({"prompt_token_ids": prompts[0] if len(prompts) == 1 else prompts} if with_ids else {}),
    }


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
