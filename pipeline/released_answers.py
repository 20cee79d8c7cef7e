"""Which answers that an earlier release saved are still right for requests that it ran in another way.

Up to c9bb5a2, an answer without a limit was cut at 256 tokens, `ask` compared its choices as they were spelled, and
what it had from a server was saved under fingerprints of its own.
"""

import math
from typing import Any

from ..cache.schema.keys import canonical, digest
from ..configs.settings import Detail
from ..media.corrections import corrections_by_name
from .backends.protocol import ServedModel
from .requests import Request, with_media
from .responses import Json

_RELEASED_MAX_TOKENS = 256
_MOST_UNEXPLAINED = 0.1  # The classifier looks no further than a reply's opening if less than this is left.


def released_bodies(body: Any, default: Detail) -> list[Any]:
    """`ask` left the detail open where it now names the default one."""
    return [body, with_media(body, lambda source: {"detail": "auto"} if source.get("detail") == default else {})]


def server_answer_by_content(reply: Json, content_body: Any, model: ServedModel) -> str | None:
    """The model fingerprint of a reply that `ask --server` saved for these very bytes."""
    return _server_answer(reply, "fingerprint", content_body, model) if content_body else None


def server_answer_by_name(reply: Json, request: Request, model: ServedModel) -> str | None:
    """The model fingerprint of a reply that `ask --server` saved for a file of this name."""
    if not (name := request.media_name):
        return None
    body = with_media(request.body, lambda _: {"url": name})
    return _server_answer(reply, "line_fingerprint", body, model, *corrections_by_name(name))


def _server_answer(reply: Json, field: str, body: Any, model: ServedModel, *corrections: str) -> str | None:
    response = reply["response"]["body"]
    if "model_fingerprint" in reply or "choices" not in response or was_cut_early(body, response):
        return None
    for sent in released_bodies(body, model.detail):
        for form in map(canonical, filter(None, [sent, with_literal_choices(sent, response)])):
            for system, given_by in zip(model.system_fingerprints, model.fingerprints, strict=True):
                if reply.get(field) == digest("chat on a server", system, form, *corrections):
                    return given_by
    return None


def with_literal_choices(body: Any, response: Json) -> Json | None:
    """A request to classify as a release would have put it, unless today's answer could differ from `response`."""
    match body, response:
        case {"structured_outputs": {"classify": {"choices": choices}}}, {"choices": [{"choice_logprobs": scores}]}:
            *_, second, best = masses = sorted(math.exp(score["logprob"]) for score in scores)
            if abs(1 - sum(masses)) < min(_MOST_UNEXPLAINED, best - second):
                return {**body, "structured_outputs": {"choice": choices}}
    return None


def with_released_limit(body: Any, response: Json, context_tokens: int) -> Json | None:
    """A request without a limit as a release would have put it, unless `response` was cut by that."""
    if not _has_no_limit(body) or "choices" not in response or was_cut_early(body, response):
        return None
    limit = min(_RELEASED_MAX_TOKENS, context_tokens - response["usage"]["prompt_tokens"])
    return {**body, "max_tokens": max(limit, int(body.get("min_tokens") or 0))}


def was_cut_early(body: Any, response: Json) -> bool:
    """Whether a release ended an answer at a limit that the request did not set."""
    is_cut = any(choice["finish_reason"] == "length" and "repeats_from" not in choice for choice in response["choices"])
    length = response["usage"]["completion_tokens"]
    return is_cut and _has_no_limit(body) and (length == _RELEASED_MAX_TOKENS or len(response["choices"]) > 1)


def _has_no_limit(body: Any) -> bool:
    return body.get("max_tokens") is None and body.get("max_completion_tokens") is None
