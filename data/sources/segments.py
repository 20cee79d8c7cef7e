"""Turns each long video among some rows into its segments, so that the model sees all of it at its usual rate."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from functools import partial

from ...configs.errors import RequestError, SetupError
from ...pipeline.fingerprints import file_status
from ...pipeline.responses import Json
from ...storage.access import OPEN_ACCESS, Access
from ...storage.addresses import Segment
from ...storage.reader import MediaReader, Unreadable
from ..rows import Row
from .documents import SavedReply

_SHORTEST_S = 0.1


def check_every(every_s: float | None) -> None:
    if every_s is not None and not every_s >= _SHORTEST_S:
        raise SetupError(f"--every is {every_s}, but must be at least {_SHORTEST_S} seconds")


def with_segments(
    rows: Iterable[Row], length_s: float, saved_reply: SavedReply = lambda _: None, access: Access = OPEN_ACCESS
) -> Iterator[Row]:
    """A video of one segment keeps its name. So does one that cannot be read, whose requests will say why."""
    for row in rows:
        found = [row]
        with contextlib.suppress(RequestError):
            if row.parts:
                found = [_unless_too_long(row, length_s, access)]
            elif row.kind == "video" and row.url:
                found = _segments(row, length_s, saved_reply, access)
        yield from found


def _segments(row: Row, length_s: float, saved_reply: SavedReply, access: Access) -> list[Row]:
    reader = row.reader(access.reader)
    url, named = reader.locate(row.url)
    if isinstance(named, int):
        return [row]
    first_s, last_s = named or Segment(0)
    whole = row._replace(segment=named)
    saved = saved_reply(whole.at_segment(Segment(first_s, first_s + length_s))) or saved_reply(row) or {}
    duration = _duration(access, reader, url, saved.get("duration"))
    last_s = min(last_s, duration["s"])
    count = math.ceil(round((last_s - first_s) / length_s, 6))
    if count <= 1:
        return [row._replace(segment=named, times_s=(first_s, last_s), noted={"duration": duration})]
    starts = [round(first_s + place * length_s, 3) for place in range(count)]
    rows = [whole.at_segment(Segment(*times)) for times in zip(starts, [*starts[1:], last_s], strict=True)]
    return [rows[0]._replace(noted={"duration": duration}), *rows[1:]]


def _duration(access: Access, reader: MediaReader, url: str, saved: Json | None) -> Json:
    """A video that is unchanged, or cannot be read for now, is as long as it was."""
    status = file_status(reader, [url])
    if saved and status and saved["file_status"] == status:
        return saved
    try:
        return {"s": access.call(url, partial(reader.duration_s, url)), "file_status": status}
    except Unreadable:
        if saved:
            return saved
        raise


def _unless_too_long(row: Row, length_s: float, access: Access) -> Row:
    for part in row.parts:
        if part.kind == "video" and len(_segments(part, length_s, lambda _: None, access)) > 1:
            cause = f"{part.name} is longer than {length_s:g} s: name a segment of it, as in #t=0,{length_s:g}"
            return row._replace(url="", fault=cause)
    return row
