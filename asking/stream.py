"""Answers about what a program holds in its hands, in order and as they come."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ..configs.errors import RequestError
from ..media.content import content_of
from ..media.pictures import Picture, picture_bytes
from ..media.reader import ALLOW_ALL, MediaReader, is_local, media_name
from ..models.layout import Kind
from ..pipeline.answering import Pipeline
from ..pipeline.batch_input import Line
from ..pipeline.lines import start_line
from ..pipeline.responses import Json
from .asked import Asked
from .folder import MediaFile, find_media, kind_by_name, of_kinds
from .questions import Answer, Question

Medium = str | os.PathLike[str] | bytes | Image.Image


class _Source(NamedTuple):
    name: str
    url: str
    kind: Kind
    content: bytes | RequestError | None = None  # None if the URL leads to it


class _Waiting(NamedTuple):
    asked: Asked
    row: Future[Json | None]


def stream_answers(
    pipeline: Pipeline, media: Medium | Iterable[Medium], questions: Sequence[Question], window: int
) -> Iterator[Answer]:
    """Reads `media` at most `window` items ahead. Closing the iterator cancels those."""
    waiting: deque[_Waiting] = deque()
    try:
        for source in _sources(media, pipeline):
            waiting += _start(pipeline, source, questions)
            while waiting and (waiting[0].row.done() or len(waiting) >= window * len(questions)):
                yield _take_first(waiting)
        while waiting:
            yield _take_first(waiting)
    finally:
        for unanswered in waiting:
            unanswered.row.cancel()


def _sources(media: Medium | Iterable[Medium], pipeline: Pipeline) -> Iterator[_Source]:
    if isinstance(media, str | os.PathLike) and os.path.isdir(media):  # noqa: PTH112  (Path's raises on a long URL)
        files = of_kinds(find_media(Path(media)), pipeline.kinds)
        return (_Source(file.name, file.url, file.kind) for file in files)
    several = [media] if isinstance(media, str | os.PathLike | bytes | Image.Image) else media
    return (_source(medium, f"item {index}", "video" in pipeline.kinds) for index, medium in enumerate(several))


def _source(medium: Medium, name: str, takes_video: bool) -> _Source:
    if isinstance(medium, Image.Image):
        try:
            return _Source(name, name, "image", picture_bytes(medium, name))
        except RequestError as error:
            return _Source(name, name, "image", error)
    if isinstance(medium, bytes):
        return _Source(name, name, "video" if takes_video and not _is_picture(medium) else "image", medium)
    if isinstance(medium, str) and not is_local(medium):
        return _Source(media_name(medium), medium, kind_by_name(media_name(medium)))
    if isinstance(medium, str | os.PathLike):
        file = MediaFile.at(Path(medium), Path(medium))
        return _Source(file.name, file.url, file.kind)
    raise TypeError(f"{name} is a {type(medium).__name__}, not a path, bytes or a Pillow image")


def _is_picture(data: bytes) -> bool:
    with contextlib.suppress(RequestError):
        return bool(Picture(data, "").size)
    return False


def _start(pipeline: Pipeline, source: _Source, questions: Sequence[Question]) -> Iterator[_Waiting]:
    """One read serves all questions. The next item is read anew, even under the same name."""
    held = {source.url: content_of(source.content)} if isinstance(source.content, bytes) else {}
    reader = MediaReader(ALLOW_ALL, Path.cwd(), held).for_job()
    for question in questions:
        asked = Asked(source._replace(content=None), question)  # the pool holds the bytes for as long as it needs them
        line = Line(None, fault=source.content) if isinstance(source.content, RequestError) else asked.line()
        yield _Waiting(asked, start_line(pipeline, 1, line, reader))


def _take_first(waiting: deque[_Waiting]) -> Answer:
    row = waiting[0].row.result()  # it stays there while we wait, so that an interrupt cancels it too
    assert row
    return waiting.popleft().asked.answer(row)
