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
from ..media.pictures import Picture, picture_bytes
from ..media.reader import ALLOW_ALL, MediaReader, is_local, media_name
from ..models.layout import Kind
from ..pipeline.answering import Pipeline
from ..pipeline.bodies import CHAT_URL
from ..pipeline.responses import Json
from .folder import MediaFile, find_media, kind_by_name, of_kinds
from .questions import Answer, Question

Medium = str | os.PathLike[str] | bytes | Image.Image


class _Source(NamedTuple):
    name: str
    url: str
    kind: Kind
    content: bytes | RequestError | None = None  # None if the URL leads to it


class _Asked(NamedTuple):
    source: _Source
    question: Question
    response: Future[Json]


def stream_answers(
    pipeline: Pipeline, media: Medium | Iterable[Medium], questions: Sequence[Question], window: int
) -> Iterator[Answer]:
    """Reads `media` at most `window` items ahead. Closing the iterator cancels those."""
    asked: deque[_Asked] = deque()
    try:
        for source in _sources(media, pipeline):
            named = source._replace(content=None)  # the pool holds the bytes for as long as it needs them
            asked += (_Asked(named, question, _submit(pipeline, source, question)) for question in questions)
            while asked and (asked[0].response.done() or len(asked) >= window * len(questions)):
                yield _take_first(asked, pipeline)
        while asked:
            yield _take_first(asked, pipeline)
    finally:
        for waiting in asked:
            waiting.response.cancel()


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


def _submit(pipeline: Pipeline, source: _Source, question: Question) -> Future[Json]:
    try:
        if isinstance(source.content, RequestError):
            raise source.content
        reader = MediaReader(ALLOW_ALL, Path.cwd(), {} if source.content is None else {source.url: source.content})
        return pipeline.submit(pipeline.prepare(CHAT_URL, question.body(source.url, source.kind), reader))
    except RequestError as error:
        failure: Future[Json] = Future()
        failure.set_exception(error)
        return failure


def _take_first(asked: deque[_Asked], pipeline: Pipeline) -> Answer:
    source, question, response = asked[0]  # it stays there while we wait, so that an interrupt cancels it too
    try:
        answer = Answer.given(source.name, question, response.result())
    except RequestError as error:
        pipeline.count_failure()
        answer = Answer.failed(source.name, question, source.url, error.message)
    asked.popleft()
    return answer
