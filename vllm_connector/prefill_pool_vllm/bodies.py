"""Rewrites a request's body, so that no uuid in it is a client's and each picture that may be a hit has a ticket."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException

from .pixels import decodes_alike
from .schema.keys import item_digest
from .tickets import ticket_for

_CHAT_PATH = "/v1/chat/completions"  # Other routes get no tickets, since some show a prompt's uuids to the client.
_EMBEDS = ("image_embeds", "audio_embeds", "video_embeds")
_MEDIA = ("image_url", "input_image", "image_pil", "audio_url", "input_audio", "video_url", "prompt_embeds", *_EMBEDS)


@dataclass(frozen=True)
class Rewriter:
    tiling: Mapping[str, object]
    secret: str
    allows_embeds: bool  # vLLM begins to accept them as soon as it has a connector, whatever its flags say

    def rewritten(self, path: str, data: bytes) -> bytes:
        try:
            body = json.loads(data)
        except ValueError:  # vLLM reads JSON with the same function, so it will find no uuid either
            return data
        if not isinstance(body, dict):
            return data
        if body.get("features"):
            raise HTTPException(400, "features is not accepted, since its mm_hashes are uuids of the client's choice")
        parts, salt = list(_media_parts(body)), body.get("cache_salt") or ""
        has_options = body.get("mm_processor_kwargs") or body.get("media_io_kwargs")
        may_hit = path.endswith(_CHAT_PATH) and isinstance(salt, str) and not has_options
        for part in parts:
            if _is_of(part, _EMBEDS) and not self.allows_embeds:
                raise HTTPException(400, "embeddings are not accepted as input: start vLLM with --enable-mm-embeds")
            part.pop("uuid", None)
            if may_hit and (file := _inline_picture(part)) and decodes_alike(file):
                part["uuid"] = ticket_for(item_digest(file, self.tiling), salt, self.secret)
        return json.dumps(body).encode() if parts else data


def _media_parts(body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Searches every list, since each route has its own place for parts. A tool's parameter named uuid is in none."""
    unvisited: list[object] = [body]
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, dict):
            unvisited += node.values()
        elif isinstance(node, list):
            unvisited += node
            yield from (child for child in node if isinstance(child, dict) and _is_of(child, _MEDIA))


def _is_of(part: dict[str, Any], kinds: tuple[str, ...]) -> bool:
    """vLLM goes by a part's type or by its fields."""
    return part.get("type") in kinds or any(kind in part for kind in kinds)


def _inline_picture(part: dict[str, Any]) -> bytes | None:
    """Only vLLM fetches other URLs, under its own restrictions, and what it will get cannot be known here."""
    source = part.get("image_url") if part.get("type", "image_url") == "image_url" else None
    url = source.get("url") if isinstance(source, dict) else source
    if not isinstance(url, str) or not url.startswith("data:"):
        return None
    header, _, payload = url.partition(",")
    try:
        return base64.b64decode(payload, validate=True) if header.endswith(";base64") else None
    except ValueError:
        return None
