"""Copies a manifest's text into UTF-8, from the encoding that the user has named."""

import shutil
from pathlib import Path

from ...configs.errors import SetupError
from .protocol import TableFile

_PIECE_CHARACTERS = 1 << 20


def copy_in_utf8(file: TableFile) -> Path:
    """Every pass over the copy sees the same text, whatever becomes of the file.

    A file that is UTF-8 beyond ASCII stays so, since the encoding may be meant for an archive that its rows name.
    """
    path, encoding = Path(shutil.copyfile(file.path, file.scratch / "text")), file.encoding
    try:
        is_ascii = _check_utf8(path)
        if not (encoding and is_ascii):
            return path
    except ValueError:
        if not encoding:
            raise SetupError(
                f'{file.name} is not in UTF-8: give --encoding, such as utf-16 for Excel\'s "Unicode Text", '
                "or for its plain CSV cp1252 in the West and cp932 in Japan"
            ) from None
    copy = file.scratch / "utf-8"
    try:
        with path.open(encoding=encoding, newline="") as text, copy.open("w", encoding="utf-8", newline="") as target:
            shutil.copyfileobj(text, target)
    except UnicodeError as error:
        raise SetupError(f"{file.name} is not in {encoding}: give another --encoding ({error})") from None
    return copy


def _check_utf8(path: Path) -> bool:
    """Whether it is all ASCII. Raises ValueError if it is no text in UTF-8, which never holds a NUL as UTF-16 does."""
    is_ascii = True
    with path.open(encoding="utf-8", newline="") as text:
        while piece := text.read(_PIECE_CHARACTERS):
            if "\0" in piece[:2]:
                raise ValueError
            is_ascii &= piece.isascii()
    return is_ascii
