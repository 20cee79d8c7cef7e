"""Whether an earlier answer can be its line's, where some of the line's media cannot be read to make sure."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice, product

from PIL import Image

from ..configs.errors import RequestError
from ..media.corrections import corrections_by_name
from ..media.reader import MediaReader, Unreadable
from ..models.family import Family
from ..models.layout import Layout, Tiling
from .answering import Pipeline
from .batch_input import Line
from .bodies import Body, EncodeBody, parse_body
from .prompts import PlacedItem, media_parts
from .responses import Json

_BLANK_EDGE = 64  # in pixels, and so also the number of aspect ratios that are tried
_MAX_GUESSES = 256
_GUESSED = ""  # as the name of an item


def unverified_notice(count: int, first_cause: str) -> str:
    return f"{count} earlier answers are kept unverified, and the next resume checks them. The first: {first_cause}"


class PartialCheck:
    """Safe across threads."""

    def __init__(self, pipeline: Pipeline, reader: MediaReader) -> None:
        self._pipeline, self._prompts, self._reader = pipeline, pipeline.prompts, reader
        self._picture_layouts = lru_cache(partial(_picture_layouts, pipeline.prompts.family))

    def answered_at(self, line: Line, row: Json) -> str | None:
        """The row's precision, if all that can be checked is as it was when the row was written."""
        try:
            if not (precision := self._precision_by_name(line, row)):
                line = Line(line.custom_id, line.url, self._pipeline.released_form(line.body, row) or line.body)
                if not (precision := self._precision_by_name(line, row)) and "line_fingerprint" in row:
                    return None
            body, response = parse_body(line.url, line.body), row["response"]["body"]
            guesses = list(self._possible_items(body, response["prefill_pool"]["items"]))
            found = (self._precision_with(list(items), body, row) for items in islice(product(*guesses), _MAX_GUESSES))
            return precision or next(filter(None, found), None)
        except (RequestError, LookupError, TypeError, ValueError):  # The line has another fault, or the row is not its.
            return None

    def _precision_by_name(self, line: Line, row: Json) -> str | None:
        return self._pipeline.matching(row.get("line_fingerprint"), partial(self._pipeline.line_fingerprint, line))

    def _possible_items(self, body: Body, recorded: list[Json]) -> Iterator[list[PlacedItem]]:
        """For each media part: what it is if it can be read, and else what it may have been."""
        parts = body.input if isinstance(body, EncodeBody) else media_parts(body.messages or [])
        for part, item in zip(parts, recorded, strict=True):
            try:  # A part that stands alone has just failed, and a second download could take minutes.
                found = self._prompts.read_item(part, body, self._reader)[0] if len(parts) > 1 else None
            except Unreadable:
                found = None
            if found and found.digest != item["hash"]:
                raise ValueError("an item has changed")
            tiling = self._prompts.tiling(part, body)
            layouts = self._picture_layouts(tiling) if part.kind == "image" else []
            if corrections_by_name(part.source.url):  # The recorded digest may be from before a correction.
                layouts = []
            fitting = (layout for layout in layouts if layout.tiles == item["tiles"])
            yield [found] if found else [PlacedItem(item["hash"], _GUESSED, tiling, layout) for layout in fitting]

    def _precision_with(self, items: list[PlacedItem], body: Body, row: Json) -> str | None:
        """For rows without a line fingerprint. They hold each item's digest, so only its layout has to be guessed."""
        if isinstance(body, EncodeBody):
            raise ValueError("every row of that route has a line fingerprint")
        messages, prompt_tokens = body.messages or [], row["response"]["body"]["usage"]["prompt_tokens"]
        prompt = self._prompts.from_items(messages, items, body)
        # Where a picture is one tile of any size, the length of the prompt gives that size away.
        guessed = [index for index, item in enumerate(items) if item.name == _GUESSED and item.layout.tiles == 1]
        if guessed and (missing := prompt_tokens - len(prompt.token_ids)):
            item = items[guessed[0]]
            layout = replace(item.layout, rows=1, columns=max(1, item.layout.tile_tokens + missing))
            items[guessed[0]] = item._replace(layout=layout)
            prompt = self._prompts.from_items(messages, items, body)
        return self._pipeline.precision_of(row, body, prompt)


@dataclass(frozen=True)
class _Blank:
    """An `Item` that is only a size."""

    size: tuple[int, int]
    sampling: None = None

    def frames(self) -> Iterator[Image.Image]:
        return iter(())


def _picture_layouts(family: Family, tiling: Tiling) -> list[Layout]:
    """One for each text that a picture of some shape has in a prompt."""
    sizes = (size for edge in range(1, _BLANK_EDGE + 1) for size in [(_BLANK_EDGE, edge), (edge, _BLANK_EDGE)])
    layouts = (family.layout(_Blank(size), tiling) for size in sizes)
    return list({layout.text: layout for layout in layouts}.values())
