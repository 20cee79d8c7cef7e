"""The route that takes a job from bucket to bucket. The job is then a batch, whose input is its order."""

import threading

from fastapi import APIRouter

from ..configs.errors import RequestError, SetupError
from ..configs.settings import Settings
from ..jobs.orders import JOBS_URL, Order
from ..pipeline.answering import Pipeline
from ..pipeline.responses import Json
from .batches import Batches
from .files import FileStore

_MAX_NAME_CHARACTERS = 512


def job_router(settings: Settings, pipeline: Pipeline, files: FileStore, batches: Batches) -> APIRouter:
    router, lock = APIRouter(), threading.Lock()

    def running(output: str) -> Json | None:
        return next((it for it in batches.unfinished() if it.get("output") == output), None)

    @router.post(JOBS_URL)
    def create_job(order: Order) -> Json:
        pipeline.check_model(order.model)
        try:
            order.check_allowed(settings)
        except SetupError as error:
            raise RequestError(str(error)) from None
        text, output = order.model_dump_json(by_alias=True).encode() + b"\n", order.output.rstrip("/")
        with lock:
            if earlier := running(output):
                if batches.folder(earlier["id"]).input.read_bytes() != text:
                    raise RequestError(f"{earlier['id']} is writing to that output: cancel it first", 409, "conflict")
                return batches.get(earlier["id"])
            file, name = files.add([text], f"{order.command}.json", "batch"), f"{order.command} {output}"
            return batches.create(file["id"], JOBS_URL, "24h", {"name": name[:_MAX_NAME_CHARACTERS]}, output=output)

    return router
