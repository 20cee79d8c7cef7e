"""How much media one request may bring."""

MAX_MEDIA_BYTES = 1 << 30  # of a file, an object or a member, and of all that one request names
MAX_INFLATED_BYTES = 256 << 20  # of a compressed member or download, since a tiny one could otherwise fill the memory


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_MEDIA_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB")


def check_inflated_size(size_bytes: int, kind: str = "member") -> None:
    if size_bytes > MAX_INFLATED_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_INFLATED_BYTES >> 20} MiB for a compressed {kind}")
