"""Which answers that an earlier release saved are still right for requests that it ran in another way.

Up to c9bb5a2, an answer without a limit was cut at 256 tokens, and `ask` compared its choices as they were spelled.
"""

import math
from typing import Any

from .responses import Json

_RELEASED_MAX_TOKENS = 256
_MOST_UNEXPLAINED = 0.1  # The classifier looks no further than a reply's opening if less than this is left.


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
