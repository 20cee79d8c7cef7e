"""The routes of OpenAI's Batch API: files and batches."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, UploadFile
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from ..pipeline.responses import Json
from .batches import Batches
from .files import FileStore, Position, position

Limit = Annotated[int, Query(ge=1, le=10_000)]


class Expiry(BaseModel, extra="forbid"):
    anchor: Literal["created_at"] = "created_at"  # of the file, and not of its batch
    seconds: int = Field(ge=1, le=10**10)


class NewBatch(BaseModel, extra="forbid"):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/responses", "/v1/embeddings", "/v1/encode"]
    completion_window: str = Field("24h", max_length=16)
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = Field(
        None, max_length=16
    )
    output_expires_after: Expiry | None = None


def batch_api_router(files: FileStore, batches: Batches) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/files")
    def upload_file(
        file: UploadFile,
        purpose: Annotated[Literal["batch", "vision", "user_data"], Form()],
        lifetime_s: Annotated[int | None, Form(alias="expires_after[seconds]", ge=1)] = None,
    ) -> Json:
        return files.add(iter(partial(file.file.read, 1 << 20), b""), file.filename or "", purpose, lifetime_s)

    @router.get("/files")
    def list_files(
        purpose: str | None = None, after: str | None = None, limit: Limit = 10_000, order: str = "desc"
    ) -> Json:
        listed = [file for file in files.all() if purpose in (None, file["purpose"])]
        return _page(listed, files.position(after) if after else None, limit, order != "asc")

    @router.get("/files/{file_id}")
    def get_file(file_id: str) -> Json:
        return files.get(file_id)

    @router.get("/files/{file_id}/content")
    def get_content(file_id: str) -> FileResponse:
        return FileResponse(files.path(file_id), media_type="application/octet-stream")

    @router.delete("/files/{file_id}")
    def delete_file(file_id: str) -> Json:
        files.delete(file_id)
        return {"id": file_id, "object": "file", "deleted": True}

    @router.post("/batches")
    def create_batch(batch: NewBatch) -> Json:
        lifetime_s = batch.output_expires_after.seconds if batch.output_expires_after else None
        return batches.create(batch.input_file_id, batch.endpoint, batch.completion_window, batch.metadata, lifetime_s)

    @router.get("/batches")
    def list_batches(after: str | None = None, limit: Limit = 20) -> Json:
        return _page(batches.all(), position(batches.get(after)) if after else None, limit)

    @router.get("/batches/{batch_id}")
    def get_batch(batch_id: str) -> Json:
        return batches.get(batch_id)

    @router.post("/batches/{batch_id}/cancel")
    def cancel_batch(batch_id: str) -> Json:
        return batches.cancel(batch_id)

    return router


def _page(records: list[Json], after: Position | None, limit: int, newest_first: bool = True) -> Json:
    """One page of a list, in OpenAI's form. The record that stood at `after` need not be there any more."""
    if after:
        records = [it for it in records if (position(it) < after if newest_first else position(it) > after)]
    data = sorted(records, key=position, reverse=newest_first)[:limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return {"object": "list", "data": data, "has_more": limit < len(records), **ends}
