"""The one way to try again at a web server, an object store or a prefill-pool server."""

import math
import random
import time
from collections.abc import Iterator

_LONGEST_PAUSE_S = 2.0


def attempts(first_pause_s: float, total_pause_s: float = math.inf) -> Iterator[None]:
    """Yields once for each attempt, and sleeps in between, until it has slept for `total_pause_s`.

    The pauses double. Each is up to half as long again, by chance, so that threads which failed together come apart.
    """
    pause_s = first_pause_s
    yield
    while total_pause_s > 0:
        time.sleep(slept_s := pause_s * random.uniform(1, 1.5))
        pause_s, total_pause_s = min(2 * pause_s, _LONGEST_PAUSE_S), total_pause_s - slept_s
        yield
