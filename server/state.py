"""Records under the state folder, one JSON file each."""

import json
import os
import tempfile
from pathlib import Path

from ..pipeline.responses import Json


def save(path: Path, record: Json) -> None:
    """A reader, or a restart, sees the old record or the new, and never part of one."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False) as draft:
        json.dump(record, draft)
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(path)


def load(path: Path) -> Json | None:
    try:
        record: Json = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    return record


def page(records: list[Json], after: str | None, limit: int, newest_first: bool = True) -> Json:
    """One page of an OpenAI list."""
    records = sorted(records, key=lambda record: (record["created_at"], record["id"]), reverse=newest_first)
    ids = [record["id"] for record in records]
    start = ids.index(after) + 1 if after in ids else len(ids) if after else 0
    data = records[start : start + limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return {"object": "list", "data": data, "has_more": start + limit < len(records), **ends}
