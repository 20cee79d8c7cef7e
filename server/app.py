"""The server: a named pool or an engine in this process, and the routes around it."""

import contextlib
import logging
import tempfile
from functools import partial
from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import Body, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..cache.redis_link import is_loopback
from ..configs.errors import RequestError, SetupError, describe
from ..configs.files import private_folder
from ..configs.settings import Settings
from ..pipeline.backends.pool import Session
from ..pipeline.responses import Json
from ..storage.locks import locked
from .batch_api import batch_api_router
from .batches import Batches
from .dispatcher import Dispatcher, Jobs
from .files import FileStore, disk_error
from .history import History
from .http_server import Gate, HttpServer, bind, connection_limit, refusal
from .inference import Inference
from .job import ThreadJobs
from .job_api import job_router
from .metrics import Metrics
from .stats_page import page_router
from .streams import unavailable

log = logging.getLogger(__name__)

DEFAULT_POOL = "default"


def serve(settings: Settings) -> None:
    """Serves until SIGINT, SIGTERM or the loss of the pool. Quick checks come before the pool's slow start."""
    if not settings.api_key and not is_loopback(settings.host):
        raise SetupError(f"serving on {settings.host} needs --api-key; without one, only loopback is allowed")
    if not settings.in_process:
        settings = settings.model_copy(update={"pool": settings.pool or DEFAULT_POOL})
    with contextlib.ExitStack() as stack:
        _lock_state(settings, stack)
        listener = stack.enter_context(bind(settings))
        session = Session.launch(settings, stack)
        files = FileStore(settings.state_dir / "files", settings.file_lifetime_s)
        batches, jobs = Batches(settings, files), _open_jobs(settings, session, stack)
        stack.enter_context(Dispatcher(settings, batches, files, jobs).running(session.client))
        history = History()
        stack.enter_context(history.sampling(session.client))
        host, port = listener.getsockname()[:2]
        log.warning("Serving %s at http://%s:%d", settings.model, f"[{host}]" if ":" in host else host, port)
        max_connections = connection_limit()
        app = _build_app(settings, session, files, batches, history)
        # A quarter of the connections stays free for those who have yet to ask, such as a probe of /health.
        app.add_middleware(Gate, settings=settings, max_requests=max_connections * 3 // 4)
        HttpServer(app, lambda: session.client.failure or jobs.failure, max_connections).run([listener])
        failure = session.client.failure or jobs.failure  # Closing the pool would give it one.
    if failure:
        raise SetupError(f"{str(failure).rstrip('.')}. Unfinished batches go on when the server next starts.")


def _open_jobs(settings: Settings, session: Session, stack: contextlib.ExitStack) -> Jobs:
    if settings.in_process:
        return stack.enter_context(contextlib.closing(ThreadJobs(session, settings.max_jobs)))
    from .ray_jobs import RayJobs  # Only a server on Ray may import it.

    return RayJobs(settings.pool or DEFAULT_POOL)


def _lock_state(settings: Settings, stack: contextlib.ExitStack) -> None:
    try:
        for name in ("", "files", "batches"):  # The state folder itself may be someone else's, such as a volume.
            private_folder(settings.state_dir / name)
        (lock := settings.state_dir / "lock").touch()
        stack.enter_context(locked(lock, f"cannot use the state folder {settings.state_dir}: another server uses it"))
    except OSError as error:
        raise SetupError(f"cannot use the state folder {settings.state_dir}: {error.strerror}") from None


def _build_app(settings: Settings, session: Session, files: FileStore, batches: Batches, history: History) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages load scripts from elsewhere
    app.include_router(Inference(session.pipeline, settings).router)
    app.include_router(batch_api_router(files, batches))
    app.include_router(job_router(settings, session.pipeline, files, batches))
    app.include_router(page_router(history, files, batches))
    for kind in (RequestError, SetupError, RequestValidationError, HTTPException, OSError, ClientDisconnect):
        app.add_exception_handler(kind, partial(_explain, settings))
    common: Json = {"object": "model", "created": 0, "owned_by": "prefill-pool"}
    common["max_queued_requests"] = settings.max_queued_requests
    pipeline, model = session.pipeline, common | session.pipeline.description()

    @app.get("/v1/models")
    def list_models() -> Json:
        """It leaves out the embedding model, since clients offer whatever is listed here for chats."""
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    def get_model(name: str) -> Json:
        if name in pipeline.embedding_names:
            return common | pipeline.embeddings.description()
        pipeline.check_model(name)
        return model

    probes = CapacityLimiter(4)  # The threads that other routes share can all be busy, or waiting for the pool.

    @app.get("/health")
    async def health() -> Response:
        ready = await to_thread.run_sync(session.client.has_ready_worker, limiter=probes)
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    @app.get("/stats")
    def stats() -> Json:
        return session.client.snapshot().document()

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(Metrics(session.client.snapshot())), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.post("/scale")
    def scale(workers: Annotated[int, Body(embed=True, ge=1, le=100_000)]) -> Json:
        try:
            session.client.scale(workers, wait=False)
        except SetupError as error:
            raise RequestError(str(error)) from None
        return {"workers": workers}

    return app


async def _explain(settings: Settings, request: Request, error: Exception) -> Response:
    """The response to any error, in OpenAI's form."""
    match error:
        case RequestError():
            return refusal(error)
        case SetupError():
            return refusal(unavailable(error))
        case RequestValidationError():
            return refusal(RequestError(describe(error)))
        case OSError():
            return refusal(disk_error(error, f"the state folder {settings.state_dir}"))
        case HTTPException(__cause__=OSError() as cause):  # A large upload waits there while it arrives.
            return refusal(disk_error(cause, f"the temporary folder {tempfile.gettempdir()}"))
        case HTTPException(status_code=404 | 405):
            return refusal(_unknown_route(request, error.status_code))
        case HTTPException():
            return refusal(RequestError(error.detail, error.status_code))
    return Response(status_code=499)  # The client has gone, which is not worth a line in the log.


def _unknown_route(request: Request, status: int) -> RequestError:
    paths = request.app.openapi()["paths"]
    routes = ", ".join(f"{method.upper()} {path}" for path, methods in paths.items() for method in methods)
    message = f"there is no route {request.method} {request.url.path[:200]}. This server has: {routes}"
    return RequestError(message, status, "unknown_url")
