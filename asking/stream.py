"""Answers about what a program holds in its hands, in order and as they come."""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ValidationError

from ..configs.errors import RequestError, describe
from ..configs.settings import Detail
from ..media.addresses import page_url
from ..media.content import content_of
from ..media.pages import PageRanges, is_pdf, page_count
from ..media.pictures import Picture, picture_bytes
from ..media.reader import ALLOW_ALL, MediaReader, is_local, media_name
from ..models.layout import Kind
from ..pipeline.answering import Pipeline
from ..pipeline.batch_input import Line
from ..pipeline.lines import start_line
from ..pipeline.responses import Json
from .agreement import reach_agreement, summary
from .asked import Asked
from .endings import kind_by_name
from .folder import find_media, of_kinds
from .questions import Answer, Question, Reading
from .references import Reference
from .risk import Integers

log = logging.getLogger(__name__)

Medium = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]
Media = Medium | Iterable[Medium | tuple[object, Medium]]  # a pair is a caller's id and its item

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA


class _Source(NamedTuple):
    name: str
    url: str
    kind: Kind
    content: bytes | RequestError | None = None  # None if the URL leads to it
    document: str | None = None  # the URL of the file that it is a page of
    reader: MediaReader | None = None  # that has read it already


class _Waiting(NamedTuple):
    file: str  # the caller's id, or else the source's name
    asked: Asked
    row: Future[Json | None]


def stream_answers(
    pipeline: Pipeline,
    media: Media,
    questions: Sequence[Question],
    window: int,
    model: type[BaseModel] | None = None,
    pages: PageRanges | None = None,
) -> Iterator[Answer]:
    """Reads `media` at most `window` items ahead. Closing the iterator cancels those.

    With a `model`, each answer's value is an instance of it. With `pages`, each of those is an item.
    """
    with contextlib.closing(_stream(pipeline, _sources(media, pipeline, pages), questions, window)) as replies:
        for file, asked, row in replies:
            yield _answer(file, asked.answer(row), model)


def agreeing_answers(
    pipeline: Pipeline,
    media: Media,
    questions: Sequence[Question],
    window: int,
    model: type[BaseModel] | None,
    agree: float,
    pages: PageRanges | None = None,
) -> Iterator[Answer]:
    """Holds all of `media`, and gives its first answer once the last is settled."""
    sources = [(file, source._replace(reader=None)) for file, source in _sources(media, pipeline, pages)]
    answers: list[list[Answer]] = [[] for _ in sources]

    def ask(detail: Detail, places: Integers) -> Iterator[Json]:
        for place in places:
            answers[place].clear()
        with contextlib.closing(
            _stream(pipeline, (sources[it] for it in places), questions, window, detail)
        ) as replies:
            for place, (file, asked, row) in zip(places.repeat(len(questions)), replies, strict=True):
                answers[place].append(_answer(file, asked.answer(row | {"detail": detail}), model))
                yield row

    if sources:
        report = reach_agreement(ask, [(source.name, source.kind) for _, source in sources], questions, agree)
        for sentence in summary(report):
            log.info("%s", sentence)
    yield from chain.from_iterable(answers)


def _stream(
    pipeline: Pipeline,
    sources: Iterable[tuple[str, _Source]],
    questions: Sequence[Question],
    window: int,
    detail: Detail | None = None,
) -> Generator[tuple[str, Asked, Json], None, None]:
    waiting: deque[_Waiting] = deque()
    document, reader = None, None
    try:
        for file, source in sources:
            # One read serves all questions and pages. The next item is read anew, even under the same name.
            if source.reader or not (reader and document and source.document == document):
                document, reader = source.document, source.reader or _reader(source)
            waiting += _start(pipeline, file, source, questions, detail, reader)
            while waiting and (waiting[0].row.done() or len(waiting) >= window * len(questions)):
                yield _take_first(waiting)
        while waiting:
            yield _take_first(waiting)
    finally:
        for unanswered in waiting:
            unanswered.row.cancel()


def _sources(media: Media, pipeline: Pipeline, pages: PageRanges | None) -> Iterator[tuple[str, _Source]]:
    for file, source in _files(media, pipeline):
        if pages and source.kind == "image" and not isinstance(source.content, RequestError):
            yield from _pages(file, source, pages)
        else:
            yield file, source


def _files(media: Media, pipeline: Pipeline) -> Iterator[tuple[str, _Source]]:
    if isinstance(media, str | os.PathLike) and os.path.isdir(media):  # noqa: PTH112  (Path's raises on a long URL)
        for file in of_kinds(find_media(Path(media)), pipeline.kinds):
            fault = RequestError(file.fault, code="media_error") if file.fault else None
            yield file.name, _Source(file.name, file.url or file.name, file.kind, fault)
        return
    for index, item in enumerate(_items(media)):
        id_, medium = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        source = _source(medium, f"item {index}", "video" in pipeline.kinds)
        yield source.name if id_ is None else str(id_), source


def _pages(file: str, source: _Source, pages: PageRanges) -> Iterator[tuple[str, _Source]]:
    source = source._replace(reader=(reader := _reader(source)))
    try:
        lease = reader.lease(source.url)
        count = page_count(lease.content, media_name(source.url)) if lease.page is None else 1
    except RequestError as error:
        yield file, source._replace(content=RequestError(*error.args))  # without the traceback, which holds the file
        return
    is_picture = lease.page is not None or (count == 1 and not is_pdf(lease.content.data))
    if not is_picture and not any(pages.within(count)):
        log.warning("Passing over %s: its last page is %d", file, count)
    elif count == 1:
        yield file, source
    else:
        for page in pages.within(count):
            name, url = page_url(source.name, page), page_url(source.url, page)
            yield page_url(file, page), source._replace(name=name, url=url, document=source.url)


def _reader(source: _Source) -> MediaReader:
    held = {source.document or source.url: content_of(source.content)} if isinstance(source.content, bytes) else {}
    return MediaReader(ALLOW_ALL, Path.cwd(), held).for_job()


def _items(media: Media) -> Iterable[object]:
    if isinstance(media, str | os.PathLike | bytes | Image.Image):
        return [media]
    return [media] if _holds_pixels(media) and media.ndim < 4 else media


def _holds_pixels(value: object) -> TypeGuard[NDArray[Any]]:
    """Other arrays hold items, such as the paths in a data frame's column."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "buif" and value.shape != (0,)


def _source(medium: object, name: str, takes_video: bool) -> _Source:
    if medium is None:  # an empty cell, which must not end a whole table
        return _Source(name, name, "image", _unreadable(name, "it is None"))
    if isinstance(medium, Image.Image) or _holds_pixels(medium):
        try:
            picture = medium if isinstance(medium, Image.Image) else _picture_of(medium, name)
            return _Source(name, name, "image", picture_bytes(picture, name))
        except RequestError as error:
            return _Source(name, name, "image", error)
    if isinstance(medium, bytes):
        return _Source(name, name, "video" if takes_video and not _is_picture(medium) else "image", medium)
    if isinstance(medium, str) and not is_local(medium):
        return _Source(media_name(medium), medium, kind_by_name(media_name(medium)))
    if isinstance(medium, str | os.PathLike):
        reference = Reference.parse(os.fspath(medium), Path.cwd())
        path = Path(reference.file)
        url = reference.url(path.absolute().as_uri())
        return _Source(reference.name(str(path)), url, kind_by_name(reference.member or path.name))
    raise TypeError(f"{name} is a {type(medium).__name__}, not a path, bytes, a Pillow image or an array of pixels")


def _picture_of(pixels: NDArray[Any], name: str) -> Image.Image:
    """Another layout or range could only be guessed at, and a wrong guess would give a wrong answer."""
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)):
        raise _unreadable(name, f"its shape is {pixels.shape}, not (height, width) or (height, width, 1, 3 or 4)")
    if pixels.dtype.kind in "bf" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels * np.float32(255)).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise _unreadable(name, f"its {pixels.dtype} values are neither uint8 nor floats from 0 to 1")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _unreadable(name: str, cause: str) -> RequestError:
    return RequestError(f"cannot read {name}: {cause}", code="media_error")


def _is_picture(data: bytes) -> bool:
    with contextlib.suppress(RequestError):
        return is_pdf(data) or bool(Picture(data, "").size)
    return False


def _start(
    pipeline: Pipeline,
    file: str,
    source: _Source,
    questions: Sequence[Question],
    detail: Detail | None,
    reader: MediaReader,
) -> Iterator[_Waiting]:
    for question in questions:
        # The pool holds the bytes for as long as it needs them.
        asked = Asked(source._replace(content=None, reader=None), question)
        line = Line(None, fault=source.content) if isinstance(source.content, RequestError) else asked.line(detail)
        yield _Waiting(file, asked, start_line(pipeline, 1, line, reader))


def _take_first(waiting: deque[_Waiting]) -> tuple[str, Asked, Json]:
    row = waiting[0].row.result()  # it stays there while we wait, so that an interrupt cancels it too
    assert row
    file, asked, _ = waiting.popleft()
    return file, asked, row


def _answer(file: str, given: Answer, model: type[BaseModel] | None) -> Answer:
    try:
        value = model.model_validate_json(given.answer) if model and given.answer and not given.cut else given.value
    except ValidationError as error:  # a model's own validators can ask for more than its schema does
        return Answer(file, given.question, error=f"{given.answer} is no valid {error.title}: {describe(error)}")
    reading = Reading(value, given.scores, given.cut, given.detail)
    return Answer.read_as(reading, file, given.question, given.answer, given.probability, given.error)
