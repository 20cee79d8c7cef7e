"""A `file` part of a message stands for a picture of each of its pages."""

from dataclasses import replace

from ..configs.errors import RequestError
from ..media.pages import page_count
from ..storage.addresses import page_url
from ..storage.reader import MediaReader, media_name
from .bodies import Body, ChatBody
from .messages import MAX_PARTS, FilePart, ImagePart, ImageUrl


def with_pages_of_files(body: Body, reader: MediaReader) -> tuple[Body, MediaReader]:
    """The reader holds each file, so that it is read once, whatever the number of its pages."""
    if not isinstance(body, ChatBody) or not any(message.has_files for message in body.messages):
        return body, reader
    held, messages, count = dict(reader.held), [], 0

    def pages(part: FilePart) -> list[ImagePart]:
        nonlocal count
        source = part.file or part.link
        assert source
        lease, name = reader.lease(source.url), (part.file and part.file.filename) or media_name(source.url)
        held[url := f"{name} (file {len(held) + 1})"] = lease.content
        numbers = [lease.page] if lease.page else range(1, page_count(lease.content, name) + 1)
        if (count := count + len(numbers)) > MAX_PARTS:
            raise RequestError(f"its files have more than the limit of {MAX_PARTS} pages", 413, "too_large")
        links = (ImageUrl(url=page_url(url, number), detail=source.detail) for number in numbers)
        return [ImagePart.model_construct(type="image_url", source=link) for link in links]

    for message in body.messages:
        content = [it for part in message.parts for it in (pages(part) if isinstance(part, FilePart) else [part])]
        messages.append(message.model_copy(update={"parts": content}))
    return body.model_copy(update={"messages": messages}), replace(reader, held=held)
