"""Archives and documents of several pages, as sources."""

import io
import tarfile
import zipfile

from tests.support.samples import drawing, file_bytes


def document(pages, format):
    return file_bytes(drawing(1), format, save_all=True, append_images=[drawing(page + 1) for page in range(1, pages)])


def write_archive(path, files):
    """`files` gives each member's bytes by its name."""
    if str(path).lower().endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(path, "w") as archive:
            for name, data in files.items():
                (entry := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return path
