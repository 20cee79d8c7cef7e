"""Walks through a zip's directory, and reads one member. The standard library's reader holds the whole directory."""

import bz2
import io
import lzma
import re
import stat
import struct
import zlib
from collections.abc import Iterator

import inflate64

from .content import check_inflated_size, check_size
from .members import MAX_LINK_BYTES, Damaged, Member, Snapshot, decode_name, plain_name

# Each record with only the fields that are used, after its signature.
_END = struct.Struct("<4sH6xLLH")  # disk; the directory's size and offset; the comment's length
_END_64 = struct.Struct("<4s12xL20xQQ")  # disk; the directory's size and offset
_LOCATOR_BYTES = 20  # lies between those two
# system; flags, method; CRC, packed size, size; the lengths of name, extras and comment; mode, offset
_ENTRY = struct.Struct("<4sxB2xHH4xLLLHHH6xHL")
_HEADER = struct.Struct("<4s22xHH")  # the lengths of name and extras
_HEADER_GUESS_BYTES = 1024  # so that one read brings a member's header and its bytes

_DEFLATE64_PIECE_BYTES = 512  # Its library takes no limit, and a piece of this size gives 15 MB at most.

_STORED, _DEFLATE, _DEFLATE64, _BZIP2, _LZMA = 0, 8, 9, 12, 14
_OTHER_METHODS = {93: "Zstandard", 95: "XZ", 98: "PPMd"}
_ENCRYPTED_FLAG, _UTF8_FLAG, _UNIX = 1, 1 << 11, 3
_ZIP64_EXTRA, _UNICODE_NAME_EXTRA, _SEE_ZIP64 = 1, 0x7075, 0xFFFFFFFF
_UNREAD_BYTE = re.compile("[\udc80-\udcff]")
_BAD_DIRECTORY = "the archive's directory is damaged"


def zip_members(archive: Snapshot, encoding: str | None) -> Iterator[Member]:
    """Raises Damaged at a bad entry, after all that lie before it."""
    offset, end, shift = _find_directory(archive)
    while offset < end:
        entry = archive.scan(offset, _ENTRY.size)
        if len(entry) < _ENTRY.size or not entry.startswith(b"PK\1\2"):
            raise Damaged(_BAD_DIRECTORY)
        _, system, flags, method, crc, packed_bytes, size_bytes, *lengths, mode, start = _ENTRY.unpack(entry)
        text = archive.scan(offset + _ENTRY.size, lengths[0] + lengths[1])
        if (offset := offset + _ENTRY.size + sum(lengths)) > end:
            raise Damaged(_BAD_DIRECTORY)
        extras = dict(_extras(text[lengths[0] :]))
        name = plain_name(_name(text[: lengths[0]], system, flags, extras.get(_UNICODE_NAME_EXTRA, b""), encoding))
        size_bytes, packed_bytes, start = _widen([size_bytes, packed_bytes, start], extras.get(_ZIP64_EXTRA, b""))
        if not name or name.endswith("/") or (system == _UNIX and stat.S_ISDIR(mode)):
            yield Member(name, is_file=False)
        elif flags & _ENCRYPTED_FLAG:
            yield Member(name, fault="it is encrypted")
        elif start + shift + packed_bytes > archive.size_bytes or size_bytes >= 1 << 62:
            yield Member(name, fault="it is damaged: its size or place lies outside the archive")
        else:
            member = Member(name, start + shift, size_bytes, packed_bytes, method, crc)
            yield _link(archive, member, encoding) if system == _UNIX and stat.S_ISLNK(mode) else member


def _link(archive: Snapshot, member: Member, encoding: str | None) -> Member:
    """A zip keeps a symbolic link's target as that member's bytes."""
    if max(member.size_bytes, member.packed_bytes) > MAX_LINK_BYTES:
        return Member(member.name, fault="it is a symbolic link whose target is too long")
    try:
        return Member(member.name, is_file=False, target=decode_name(read_zip_member(archive, member), encoding))
    except Damaged as error:
        return Member(member.name, fault=str(error))


def read_zip_member(archive: Snapshot, member: Member) -> bytes:
    if member.method not in (_STORED, _DEFLATE, _DEFLATE64, _BZIP2, _LZMA):
        method = _OTHER_METHODS.get(member.method or 0, f"method {member.method}")
        raise Damaged(f"it is compressed with {method}, and only Deflate, Deflate64, bzip2 and LZMA are read")
    check = check_size if member.method == _STORED else check_inflated_size
    check(max(member.size_bytes, member.packed_bytes))
    raw = archive.read(member.offset, _HEADER_GUESS_BYTES + member.packed_bytes)
    if len(raw) < _HEADER.size or not raw.startswith(b"PK\3\4"):
        raise Damaged("it is damaged: its header is missing")
    start = _HEADER.size + sum(_HEADER.unpack_from(raw)[1:])
    if start > _HEADER_GUESS_BYTES:
        raw, start = archive.read(member.offset + start, member.packed_bytes), 0
    try:
        data = _unpack(memoryview(raw)[start : start + member.packed_bytes], member)
    except (zlib.error, lzma.LZMAError, OSError, ValueError, struct.error):
        raise Damaged("it is damaged: it cannot be decompressed") from None
    if len(data) > member.size_bytes:
        raise Damaged(f"it is damaged: it holds more than the {member.size_bytes} bytes that its header says")
    if len(data) < member.size_bytes or zlib.crc32(data) != member.crc:
        raise Damaged("it is damaged: its checksum is wrong")
    return data


def _unpack(packed: memoryview, member: Member) -> bytes:
    """Decompresses a member, and stops soon after the size that it claims."""
    max_bytes = member.size_bytes + 1
    if member.method == _DEFLATE:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, max_bytes)
    if member.method == _DEFLATE64:
        return _inflate64(packed, max_bytes)
    if member.method == _BZIP2:
        return bz2.BZ2Decompressor().decompress(packed, max_bytes)
    if member.method == _LZMA:
        bits, window_bytes = struct.unpack_from("<4xBL", packed)
        options = {"lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45, "dict_size": min(window_bytes, max_bytes)}
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, **options}])
        return decompressor.decompress(packed[9:], member.size_bytes)  # its stream need not mark its own end
    return bytes(packed)


def _inflate64(packed: memoryview, max_bytes: int) -> bytes:
    """The library never frees what it is given, so all pieces pass through one buffer."""
    inflater, pieces, data = inflate64.Inflater(), io.BytesIO(packed), bytearray()
    piece = bytearray(_DEFLATE64_PIECE_BYTES)
    while len(data) < max_bytes and pieces.readinto(piece):
        data += inflater.inflate(piece)
    return bytes(data)


def _find_directory(archive: Snapshot) -> tuple[int, int, int]:
    """The directory's start and end, and how many bytes stand before the zip, as in one that unpacks itself."""
    tail_start = max(0, archive.size_bytes - (_END_64.size + _LOCATOR_BYTES + _END.size + 0xFFFF))
    tail = archive.read(tail_start, archive.size_bytes)
    place = len(tail) - _END.size + 1
    while (place := tail.rfind(b"PK\5\6", 0, max(0, place + 3))) >= 0:
        _, disk, size_bytes, offset, comment_bytes = _END.unpack_from(tail, place)
        end, wide = place, place - _LOCATOR_BYTES - _END_64.size
        if wide >= 0 and tail.startswith(b"PK\6\6", wide) and tail.startswith(b"PK\6\7", place - _LOCATOR_BYTES):
            (_, disk, size_bytes, offset), end = _END_64.unpack_from(tail, wide), wide
        start = tail_start + end - size_bytes
        # A comment or a member may hold the signature too, but then the zip does not end with that record.
        if tail[place + _END.size + comment_bytes :].strip(b"\0\r\n") or place + _END.size + comment_bytes > len(tail):
            continue
        if disk:
            raise Damaged("the archive is split over several files: join them first")
        if start < offset or (start > offset and archive.read(0, 4) == b"PK\3\4"):
            raise Damaged("the archive is damaged or cut short: its directory is not where it says")
        return start, tail_start + end, start - offset
    if archive.read(0, 2) == b"PK":
        raise Damaged("the archive is cut short or damaged: the directory at its end is missing")
    raise Damaged("it is no zip or tar archive" if archive.size_bytes else "the archive is an empty file")


def _extras(raw: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start + 4 <= len(raw):
        kind, size_bytes = struct.unpack_from("<HH", raw, start)
        yield kind, raw[start + 4 : (start := start + 4 + size_bytes)]


def _widen(numbers: list[int], zip64: bytes) -> list[int]:
    """The extra field has eight bytes for each number that did not fit into four."""
    wide = (int.from_bytes(zip64[start : start + 8], "little") for start in range(0, len(zip64), 8))
    return [next(wide, number) if number == _SEE_ZIP64 else number for number in numbers]


def _name(raw: bytes, system: int, flags: int, unicode_extra: bytes, encoding: str | None) -> str:
    """Some programs on Windows put backslashes between folders."""
    if unicode_extra[1:5] == zlib.crc32(raw).to_bytes(4, "little"):
        name = decode_name(unicode_extra[5:], None)
    elif encoding and not (flags & _UTF8_FLAG or system == _UNIX or raw.isascii()):
        name = raw.decode(encoding, errors="surrogateescape")  # A short name in a code page may be valid UTF-8 too.
    else:
        name = decode_name(raw, encoding)  # macOS and Linux write UTF-8 without saying so.
    # In a name that could not be read, the byte of a backslash may be half of a character.
    return name if _UNREAD_BYTE.search(name) else name.replace("\\", "/")
