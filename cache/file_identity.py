"""When a file's status can stand for its bytes, so that they need not be read again."""

import os

_SETTLED_NS = 2 * 10**9  # many ticks of the clock that stamps files


def file_identity(status: os.stat_result) -> tuple[int, ...]:
    """Any write changes ctime, which no program can set back."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_settled(status: os.stat_result, read_at_ns: int) -> bool:
    """Whether any write after that read would change the identity.

    A write in the same tick as the last one leaves the times alone. Times in whole seconds come from a coarse file
    system, or from a read-only image that was stamped with a fixed date.
    """
    return read_at_ns - status.st_ctime_ns >= _SETTLED_NS and status.st_ctime_ns % 10**9 != 0
