"""Recognises camera RAW. Most kinds are TIFF files whose first picture is only a thumbnail."""

import re
import struct
from typing import IO

from PIL.ExifTags import Base

# Canon's CR2 and Phase One's IIQ, which sign a TIFF header, and then ORF, RW2, RAF, CR3, CRW, X3F and MRW.
_SIGNATURE = re.compile(
    rb"(II\*\0|MM\0\*)....(CR\x02\0|IIII|MMMM)"
    rb"|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|....ftypcrx |II....HEAPCCDR|FOVb|\0MRM",
    re.DOTALL,
)
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_SENSOR_DATA = {
    Base.PhotometricInterpretation: {32803, 34892},  # a colour filter array, and linear RAW
    Base.Compression: {32767, 32769, 32770, 34713, 65000, 65535},  # Sony, Epson, Samsung, Nikon, Kodak and Pentax
}
_MAX_CHILDREN = 8
_SHORT = 3


def is_camera_raw(file: IO[bytes]) -> bool:
    """A TIFF that was developed from RAW keeps the camera's name, so only sensor data counts. Moves the position."""
    file.seek(0)
    if _SIGNATURE.match(header := file.read(16)):
        return True
    if not (order := _BYTE_ORDERS.get(header[:4])):
        return False
    try:
        first = _directory(file, order, struct.unpack_from(f"{order}I", header, 4)[0])
        if Base.DNGVersion in first or _is_sensor_data(first):
            return True
        count, value = first.get(Base.SubIFDs, (0, 0))
        file.seek(value)
        count = min(count, _MAX_CHILDREN)
        children = [value] if count == 1 else struct.unpack(f"{order}{count}I", file.read(4 * count))
        return any(_is_sensor_data(_directory(file, order, child)) for child in children)
    except struct.error:
        return False


def _is_sensor_data(directory: dict[int, tuple[int, int]]) -> bool:
    return any(tag in directory and directory[tag][1] in values for tag, values in _SENSOR_DATA.items())


def _directory(file: IO[bytes], order: str, offset: int) -> dict[int, tuple[int, int]]:
    """Each tag's count, and its value if that is one number, or else where its values are."""
    file.seek(offset)
    [length] = struct.unpack(f"{order}H", file.read(2))
    return {
        tag: (count, struct.unpack_from(order + ("H" if kind == _SHORT else "I"), value)[0])
        for tag, kind, count, value in struct.iter_unpack(f"{order}HHI4s", file.read(12 * length))
    }
