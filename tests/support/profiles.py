"""ICC profiles made by code."""

import itertools
import struct

from PIL import ImageCms

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")  # red for blue


def fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


D50 = fixed(0.9642, 1, 0.8249)


def profile(device, space, connection, tags):
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + D50}
    start, table, bodies = 132 + 12 * len(tags), b"", b""
    for name, body in tags.items():
        table += name + struct.pack(">II", start + len(bodies), len(body))
        bodies += body + bytes(-len(body) % 4)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x12s48x", start + len(bodies), 0x02100000, device, space, connection, b"acsp", D50
    )
    return header + struct.pack(">I", len(tags)) + table + bodies


LINEAR_GREY = profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": b"curv" + bytes(8)})


def _press():
    """Any ink prints black, but cyan alone prints sRGB's red. The values are in CIELAB."""
    colours = {(0, 0, 0, 0): (255, 128, 128), (1, 0, 0, 0): (138, 209, 198)}
    grid = b"".join(bytes(colours.get(inks, (0, 128, 128))) for inks in itertools.product((0, 1), repeat=4))
    head = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + fixed(1, 0, 0, 0, 1, 0, 0, 0, 1)
    return profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": head + bytes(range(256)) * 4 + grid + bytes(range(256)) * 3})


CYAN_PRINTS_RED = _press()
