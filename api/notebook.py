"""Progress in a notebook's cell."""

import sys
import time

from ..pipeline.progress import OnProgress, Progress, status_line

_REFRESH_S = 0.25


def in_notebook(unit: str = "answers") -> OnProgress | None:
    """A bar that updates in place, and needs no widgets. None outside a notebook's kernel."""
    if not ((ipython := sys.modules.get("IPython")) and hasattr(ipython.get_ipython(), "kernel")):
        return None
    handle, shown_s = ipython.display.display({"text/plain": "starting"}, raw=True, display_id=True), 0.0

    def show(progress: Progress) -> None:
        nonlocal shown_s
        if not progress.left or time.monotonic() - shown_s > _REFRESH_S:
            shown_s, text = time.monotonic(), status_line(progress, unit)
            bar = f'<progress value="{progress.total - progress.left}" max="{progress.total}"></progress>'
            handle.update({"text/plain": text, "text/html": f"{bar} {text}"}, raw=True)

    return show
