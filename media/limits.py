"""How much media one request may bring."""

MAX_MEDIA_BYTES = 1 << 30  # of a file, and of all that one request names


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_MEDIA_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB")
