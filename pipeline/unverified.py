"""Whether a saved answer can be its request's, where some of the request's media cannot be read to make sure."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice, product

from PIL import Image

from ..configs.errors import RequestError
from ..media.corrections import corrections_by_name
from ..models.family import Family
from ..models.layout import Layout, Tiling
from ..storage.reader import MediaReader, Unreadable
from .answering import Pipeline
from .bodies import Body, EncodeBody, parse_body
from .items import PlacedItem, media_parts
from .released_answers import released_bodies
from .requests import Request
from .responses import Json

_BLANK_EDGE = 64  # in pixels, and so also the number of aspect ratios that are tried
_MAX_GUESSES = 256
_GUESSED = ""  # as the name of an item
_MISMATCHES = RequestError, LookupError, TypeError, ValueError  # The request has another fault, or another reply.


class PartialCheck:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._prompts = pipeline, pipeline.prompts
        self._picture_layouts = lru_cache(partial(_picture_layouts, pipeline.prompts.family))

    def fits_readable_media(self, request: Request, reply: Json) -> bool:
        with suppress(*_MISMATCHES):
            list(self._possible_items(parse_body(request.route, request.body), request.reader, reply))
            return True
        return False

    def named_at(self, request: Request, reply: Json) -> str | None:
        """The precision at which release c9bb5a2 gave this request the reply's line fingerprint."""
        pipeline, saved = self._pipeline, reply.get("line_fingerprint")
        for body in released_bodies(request.body, pipeline.detail):
            for form in filter(None, [body, pipeline.released_form(body, reply)]):
                fingerprint_at = partial(pipeline.released_line_fingerprint, request.route, form)
                if precision := pipeline.matching(saved, fingerprint_at):
                    return precision
        return None

    def released_at(self, request: Request, reply: Json) -> str | None:
        """The precision of an earlier release's reply, if all that can be checked is as it was then."""
        with suppress(*_MISMATCHES):
            if "line_fingerprint" in reply:
                precision = self.named_at(request, reply)
                return precision if precision and self.fits_readable_media(request, reply) else None
            body = parse_body(request.route, self._pipeline.released_form(request.body, reply) or request.body)
            guesses = islice(product(*self._possible_items(body, request.reader, reply)), _MAX_GUESSES)
            return next(filter(None, (self._precision_with(list(items), body, reply) for items in guesses)), None)
        return None

    def _possible_items(self, body: Body, reader: MediaReader, reply: Json) -> Iterator[list[PlacedItem]]:
        """For each media part: what it is if it can be read, and else what it may have been."""
        parts = body.input if isinstance(body, EncodeBody) else media_parts(body.messages or [])
        for part, item in zip(parts, reply["response"]["body"]["prefill_pool"]["items"], strict=True):
            try:  # A part that stands alone has just failed, and a second download could take minutes.
                found = self._prompts.items.read(part, body, reader)[0] if len(parts) > 1 else None
            except Unreadable:
                found = None
            if found and found.digest != item["hash"]:
                raise ValueError("an item has changed")
            tiling = self._prompts.items.tiling(part, body)
            layouts = self._picture_layouts(tiling) if part.kind == "image" else []
            if corrections_by_name(part.source.url):  # The recorded digest may be from before a correction.
                layouts = []
            fitting = (layout for layout in layouts if layout.tiles == item["tiles"])
            yield [found] if found else [PlacedItem(item["hash"], _GUESSED, tiling, layout) for layout in fitting]

    def _precision_with(self, items: list[PlacedItem], body: Body, reply: Json) -> str | None:
        """A reply without a line fingerprint holds each item's digest, so only its layout has to be guessed."""
        if isinstance(body, EncodeBody):
            raise ValueError("every reply of that route has a line fingerprint")
        messages, prompt_tokens = body.messages or [], reply["response"]["body"]["usage"]["prompt_tokens"]
        prompt = self._prompts.from_items(messages, items, body)
        # Where a picture is one tile of any size, the length of the prompt gives that size away.
        guessed = [index for index, item in enumerate(items) if item.name == _GUESSED and item.layout.tiles == 1]
        if guessed and (missing := prompt_tokens - len(prompt.token_ids)):
            item = items[guessed[0]]
            layout = replace(item.layout, rows=1, columns=max(1, item.layout.tile_tokens + missing))
            items[guessed[0]] = item._replace(layout=layout)
            prompt = self._prompts.from_items(messages, items, body)
        return self._pipeline.precision_of(reply, body, prompt)


@dataclass(frozen=True)
class _Blank:
    """An `Item` that is only a size."""

    size: tuple[int, int]
    sampling: None = None

    def frames(self, least_pixels: int | None = None) -> Iterator[Image.Image]:
        return iter(())


def _picture_layouts(family: Family, tiling: Tiling) -> list[Layout]:
    """One for each text that a picture of some shape has in a prompt."""
    sizes = (size for edge in range(1, _BLANK_EDGE + 1) for size in [(_BLANK_EDGE, edge), (edge, _BLANK_EDGE)])
    layouts = (family.layout(_Blank(size), tiling) for size in sizes)
    return list({layout.text: layout for layout in layouts}.values())
