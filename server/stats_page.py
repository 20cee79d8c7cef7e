"""The stats page's files, and the routes that only it uses. They are no part of the API, and may change."""

import time
from importlib.resources import files as package_files
from pathlib import PurePath
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from ..configs.errors import RequestError
from ..pipeline.responses import Json
from .batch_folder import failure_reasons
from .batches import Batches
from .files import FileStore
from .history import KEPT_S, History

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
_SHOWN_FIELDS = ("id", "request_counts", "created_at", "output_file_id", "error_file_id", "setback")


def page_router(history: History, files: FileStore, batches: Batches) -> APIRouter:
    router = APIRouter()
    contents = {file.name: file.read_bytes() for file in (package_files("prefill_pool.server") / "page").iterdir()}

    @router.get("/")
    async def page() -> Response:
        return await page_file("index.html")

    @router.get("/page/{name}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])

    @router.get("/stats/history", include_in_schema=False)
    def recent_history(span_s: Annotated[int, Query(ge=120, le=KEPT_S)] = 600) -> Json:
        return history.document(span_s, time.time())

    @router.get("/stats/batches", include_in_schema=False)
    def batch_overview(limit: Annotated[int, Query(ge=1)] = 5) -> Json:
        """Every running batch, then the next `limit` to start, then the last `limit` to end."""
        unfinished = batches.unfinished()
        waiting = [record for record in unfinished if record["status"] == "validating"]
        running = [record for record in unfinished if record["status"] != "validating"]
        # A batch that has ended just now is in both lists.
        ids = dict.fromkeys([*(record["id"] for record in running + waiting[:limit]), *batches.last_ended(limit)])
        return {
            "batches": [_overview(batches, batch_id) for batch_id in ids],
            "counts": {"running": len(running), "waiting": len(waiting), "ended": batches.ended_count},
        }

    @router.get("/stats/batches/{batch_id}/failures", include_in_schema=False)
    def failures(batch_id: str) -> Json:
        file_id = batches.get(batch_id)["error_file_id"]
        try:
            return failure_reasons(files.path(file_id) if file_id else batches.folder(batch_id).rows)
        except FileNotFoundError:
            raise RequestError("the batch has no failed lines to read", 404, "not_found") from None

    return router


def _overview(batches: Batches, batch_id: str) -> Json:
    record = batches.get(batch_id)
    status = record["status"]
    at_work = "retrying" if batches.is_held_up(batch_id) else "running"
    state = {"validating": "waiting", "in_progress": at_work}.get(status, status)
    state = "failed" if state == "completed" and not record["request_counts"]["completed"] else state
    return {name: record.get(name) for name in _SHOWN_FIELDS} | {
        "name": (record["metadata"] or {}).get("name"),
        "state": state,
        "state_since": record.get(f"{status}_at", record["created_at"]),
        "seconds_left": record.get("seconds_left") if state == "running" else None,
        "cause": record["errors"] and record["errors"]["data"][0]["message"],
    }
