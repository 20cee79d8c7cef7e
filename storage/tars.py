"""Walks through a tar's headers: ustar, GNU and PAX.

The standard library's reader keeps every member in memory, and takes a cut or damaged header for the archive's end.
"""

import re
from collections.abc import Iterator

from .members import MAX_LINK_BYTES, Damaged, HardLink, Member, Snapshot, decode_name, plain_name

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_RECORD_BYTES = 20 * _BLOCK  # to which a tar is padded, by old programs with whatever was in memory
_MAX_EXTENSION_BYTES = 1 << 20
_PAX_RECORD = re.compile(rb"([0-9]{1,7}) ([^=]+)=")
_PAX_KEYS = (b"path", b"linkpath", b"size", b"GNU.sparse.name", b"GNU.sparse.size", b"GNU.sparse.major")
_FILES, _WITHOUT_BYTES, _EXTENSIONS = b"0\x007S", b"123456", b"LKxXg"  # by a header's type


def is_tar(first_block: bytes) -> bool:
    return first_block == _ZEROS or first_block[257:262] == b"ustar" or _is_header(first_block)


def tar_members(archive: Snapshot, encoding: str | None) -> Iterator[Member | HardLink]:
    """Raises Damaged at a cut or a bad header, after all that lies before it."""
    extended: dict[bytes, bytes] = {}  # what earlier headers say of the next member
    offset: int | None = 0
    while (offset := _next_header(archive, offset or 0)) is not None:
        header = archive.scan(offset, _BLOCK)
        kind, size_bytes, offset = header[156], _number(header[124:136]), offset + _BLOCK
        if kind in _EXTENSIONS:
            extended |= _extension(archive, kind, offset, size_bytes)
        else:
            if kind == ord("S") and header[482]:  # more of a sparse file's map follows
                while archive.scan(offset, _BLOCK)[504:505].strip(b"\0"):
                    offset += _BLOCK
                offset += _BLOCK
            size_bytes = 0 if kind in _WITHOUT_BYTES else _decimal(extended.get(b"size"), size_bytes)
            member, extended = _member(header, extended, offset, size_bytes, encoding), {}
            if offset + size_bytes > archive.size_bytes:
                yield Member(member.name, fault="the archive is cut short within it")
                raise Damaged(f"the archive is cut short, within {member.name[:200]}")
            yield member
        offset += -(-size_bytes // _BLOCK) * _BLOCK


def _next_header(archive: Snapshot, start: int) -> int | None:
    """The next header's offset, or None at the end. Zeros mark the end, unless another tar was joined on after them."""
    offset = start
    while (block := archive.scan(offset, _BLOCK)) == _ZEROS:
        run = archive.scan(offset, _RECORD_BYTES)
        offset += (len(run) - len(run.lstrip(b"\0"))) // _BLOCK * _BLOCK
    if _is_header(block):
        return offset
    is_padding = offset - start >= 2 * _BLOCK and archive.size_bytes - offset < _RECORD_BYTES
    if is_padding or (offset > start and not block.strip(b"\0")):
        return None
    if len(block) < _BLOCK:
        raise Damaged("the archive is cut short: it has no end mark")
    raise Damaged(f"the archive is damaged at byte {offset}")


def _is_header(block: bytes) -> bool:
    if len(block) < _BLOCK or not re.fullmatch(rb"[0-7]+", checksum := block[148:156].strip(b"\0 ")):
        return False
    return int(checksum, 8) == sum(block) - sum(block[148:156]) + 8 * ord(" ")


def _member(
    header: bytes, extended: dict[bytes, bytes], offset: int, size_bytes: int, encoding: str | None
) -> Member | HardLink:
    kind, folder = header[156], _field(header[345:500]) if header[257:263] == b"ustar\0" else b""
    short_name = (folder + b"/" if folder else b"") + _field(header[:100])
    name = plain_name(decode_name(extended.get(b"GNU.sparse.name") or extended.get(b"path") or short_name, encoding))
    if kind in b"12":
        target = decode_name(extended.get(b"linkpath") or _field(header[157:257]), encoding)
        if kind == ord("1"):
            return HardLink(name, plain_name(target))
        return Member(name, is_file=False, target=target[:MAX_LINK_BYTES])
    if kind not in _FILES or name.endswith("/") or not name:
        return Member(name, is_file=False)
    if kind == ord("S") or any(key.startswith(b"GNU.sparse.") for key in extended):
        return Member(name, fault="it is a sparse file: pack it without --sparse")
    return Member(name, offset, size_bytes)


def _extension(archive: Snapshot, kind: int, offset: int, size_bytes: int) -> dict[bytes, bytes]:
    if size_bytes > _MAX_EXTENSION_BYTES:
        raise Damaged(f"the header at byte {offset} is larger than the limit of {_MAX_EXTENSION_BYTES >> 20} MiB")
    if len(data := archive.scan(offset, size_bytes)) < size_bytes:
        raise Damaged("the archive is cut short, within a header")
    if kind in b"LK":
        return {b"path" if kind == ord("L") else b"linkpath": _field(data)}
    values, start = {}, 0
    while kind != ord("g") and start < len(data) and data[start]:
        record = _PAX_RECORD.match(data, start)
        if not record or not record.end() < (end := start + int(record[1])) <= len(data) or data[end - 1] != ord("\n"):
            raise Damaged(f"the archive is damaged at byte {offset + start}")
        if record[2] in _PAX_KEYS:
            values[record[2]] = data[record.end() : end - 1]
        start = end
    return values


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for 8 GiB and more
        return int.from_bytes(field[1:])
    if not re.fullmatch(rb"[0-7]*", digits := _field(field).strip()):
        raise Damaged("the archive is damaged: a member's size is no number")
    return int(digits or b"0", 8)


def _decimal(digits: bytes | None, default: int) -> int:
    if digits and not re.fullmatch(rb"[0-9]{1,20}", digits):
        raise Damaged("the archive is damaged: a member's size is no number")
    return int(digits) if digits else default


def _field(raw: bytes) -> bytes:
    return raw.partition(b"\0")[0]
