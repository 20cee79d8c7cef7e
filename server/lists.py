"""OpenAI's lists: records in the order of their creation, a page at a time."""

import threading
import time

from ..pipeline.responses import Json

Position = tuple[int, str]

_lock = threading.Lock()
_latest_us = 0


def creation_time() -> Json:
    """The fields of a new record. OpenAI's is in whole seconds, so a finer one that never repeats gives the order."""
    global _latest_us
    with _lock:
        _latest_us = max(_latest_us + 1, time.time_ns() // 1000)
        return {"created_at": int(time.time()), "created_at_us": _latest_us}


def position(record: Json) -> Position:
    """Records of release 0.1.0 have only the second."""
    return record.get("created_at_us", record["created_at"] * 1_000_000), record["id"]


def page(records: list[Json], after: Position | None, limit: int, newest_first: bool = True) -> Json:
    """The record that stood at `after` need not be there any more."""
    if after:
        records = [it for it in records if (position(it) < after if newest_first else position(it) > after)]
    data = sorted(records, key=position, reverse=newest_first)[:limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return {"object": "list", "data": data, "has_more": limit < len(records), **ends}
