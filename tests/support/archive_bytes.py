"""Archives as the standard library writes them."""

import io
import stat
import tarfile
import warnings
import zipfile


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """A member is a name with its bytes, or with a type and a link's target."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (header.type, header.linkname), data = data, b""
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


def zip_bytes(members, method=zipfile.ZIP_DEFLATED, comment=b""):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive, warnings.catch_warnings(action="ignore"):
        archive.comment = comment
        for name, data in members.items() if isinstance(members, dict) else members:
            header = zipfile.ZipInfo(name)
            if isinstance(data, tuple):  # a symbolic link, given as for a tar
                header.external_attr, data = stat.S_IFLNK << 16, data[1]
            archive.writestr(header, data, method)
    return file.getvalue()
