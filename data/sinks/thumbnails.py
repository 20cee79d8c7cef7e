"""What a gallery has of a picture: a small copy, a link, and the address by which a download names it."""

import base64
import io
import os
from pathlib import Path
from urllib.parse import quote

from ...configs.errors import RequestError
from ...media.items import open_item
from ...media.pages import shown_by
from ...models.layout import Tiling
from ...pipeline.responses import Json
from ...storage.addresses import local_path, member_splits, split_part
from ...storage.reader import MediaReader, is_local
from ...storage.redaction import redacted
from ..rows import Row

# Along the longer edge. A picture that a browser cannot fetch and show itself has the larger one, to be viewed.
_SMALL_PIXELS, _LARGE_PIXELS = 200, 640
_PLAIN_ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".gif", ".bmp", ".avif")


def picture_of(row: Row, reader: MediaReader, folder: Path | None) -> Json:
    """Nothing for a file that cannot be read, which its answers say already."""
    try:
        link = link_to(row, reader, folder)
        is_plain = bool(link and link.partition("?")[0].lower().endswith(_PLAIN_ENDINGS))
        thumbnail = _thumbnail(reader, row, _SMALL_PIXELS if is_plain else _LARGE_PIXELS)
    except RequestError:
        return {}
    return {"thumbnail": thumbnail, "link": link, "isPlain": is_plain, "source": _source(row, folder)}


def link_to(row: Row, reader: MediaReader, folder: Path | None) -> str | None:
    """For a page that lies in `folder`, or with None on another machine. None where a link would lead nowhere."""
    if not is_local(row.url):
        return row.url if _is_open_on_the_web(row.url) else None
    if row.content or folder is None:
        return None
    document, part = reader.locate(row.url)
    if not os.path.isfile(path := local_path(document)):  # noqa: PTH113 (a member's long name must not raise)
        return None
    return _file_link(Path(path), folder.absolute()) + (split_part(row.url)[1] if part else "")


def _thumbnail(reader: MediaReader, row: Row, pixels: int) -> str:
    """A data: URL."""
    data = shown_by(row.reader(reader).lease(row.url), row.name).content.data
    tiling = Tiling(fps=1, max_frames=1) if row.kind == "video" else Tiling()
    picture = next(open_item(data, row.name, tiling).frames(pixels))
    picture.thumbnail((pixels, pixels))
    picture.save(encoded := io.BytesIO(), "WEBP", quality=60)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _source(row: Row, folder: Path | None) -> str | None:
    """A file's is relative to the gallery. Bytes that a manifest holds have none."""
    url = row.file_url if row.name == row.document and not row.segment else row.url  # A document's record has no page.
    if row.content or url.startswith("data:"):
        return None
    if not is_local(url):
        return redacted(url)
    file, mark, rest = url.partition("#")
    return _file_link(Path(local_path(file)), folder.absolute()) + mark + rest if folder else None


def _is_open_on_the_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://")) and not member_splits(url) and redacted(url) == url


def _file_link(path: Path, folder: Path) -> str:
    """Relative where the two share a folder, so that they can move together."""
    relative, real = os.path.relpath(path, folder), path.resolve()
    # A browser drops a folder for each `..`, even one that is a symbolic link. The system follows the link first.
    is_reliable = (folder / relative).resolve() == Path(os.path.normpath(path)).resolve() == real
    share_a_folder = path.parts[:2] == folder.parts[:2]
    return quote(os.fsencode(relative)) if is_reliable and share_a_folder else real.as_uri()
