"""Repeats a chore on a thread for as long as a block runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def polling(chore: Callable[[], None], interval_s: float) -> Iterator[None]:
    """The chore is done once more when the block ends, so it misses nothing that the block did."""
    over = threading.Event()

    def repeat() -> None:
        is_last = False
        while not is_last:
            is_last = over.wait(interval_s)
            chore()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
