"""Keeps work going on a thread for as long as a block runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def on_thread(run: Callable[[threading.Event], None], name: str, patience_s: float | None = None) -> Iterator[None]:
    """`run` is given an event that is set when the block ends. It is then waited for, but only for `patience_s`."""
    over = threading.Event()
    (thread := threading.Thread(target=run, args=[over], name=name, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join(patience_s)


def polling(chore: Callable[[], None], interval_s: float) -> contextlib.AbstractContextManager[None]:
    """The chore is done once more when the block ends, so it misses nothing that the block did."""

    def repeat(over: threading.Event) -> None:
        is_last = False
        while not is_last:
            is_last = over.wait(interval_s)
            chore()

    return on_thread(repeat, "polling")
