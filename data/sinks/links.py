"""Where a browser finds a row's full picture."""

import os
from pathlib import Path
from urllib.parse import quote

from ...storage.addresses import local_path, member_splits, page_url
from ...storage.reader import MediaReader, is_local
from ...storage.redaction import redacted
from ..rows import Row


def link_to(row: Row, reader: MediaReader, folder: Path | None) -> str | None:
    """For a page that lies in `folder`, or with None on another machine. None where a link would lead nowhere."""
    if not is_local(row.url):
        return row.url if _is_open_on_the_web(row.url) else None
    if row.content or folder is None:
        return None
    document, page = reader.locate(row.url)
    if not os.path.isfile(path := local_path(document)):  # noqa: PTH113 (a member's long name must not raise)
        return None
    link = _file_link(Path(path), folder.absolute())
    return page_url(link, page) if page else link


def _is_open_on_the_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://")) and not member_splits(url) and redacted(url) == url


def _file_link(path: Path, folder: Path) -> str:
    """Relative where the two share a folder, so that they can move together."""
    relative, real = os.path.relpath(path, folder), path.resolve()
    # A browser drops a folder for each `..`, even one that is a symbolic link. The system follows the link first.
    is_reliable = (folder / relative).resolve() == Path(os.path.normpath(path)).resolve() == real
    share_a_folder = path.parts[:2] == folder.parts[:2]
    return quote(os.fsencode(relative)) if is_reliable and share_a_folder else real.as_uri()
