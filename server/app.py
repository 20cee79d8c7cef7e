"""The server: a named pool or an engine in this process, and the routes around it."""

import asyncio
import contextlib
import fcntl
import logging
import socket
import tempfile
from functools import partial
from typing import Annotated

import uvicorn
from anyio import CapacityLimiter, to_thread
from fastapi import Body, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..api.session import Session
from ..cache.redis_link import is_loopback
from ..configs.errors import RequestError, SetupError, describe
from ..configs.settings import Settings
from ..pipeline.responses import Json
from ..workers.protocol import PoolClient
from .batches import Batches
from .dispatcher import Dispatcher, Jobs
from .files import FileStore
from .gate import Gate, refusal
from .history import History
from .inference import Inference, unavailable
from .metrics import Metrics
from .state import disk_error
from .stats_page import page_router
from .storage import storage_router
from .thread_jobs import ThreadJobs

log = logging.getLogger(__name__)

DEFAULT_POOL = "default"


def serve(settings: Settings) -> None:
    """Until SIGINT, SIGTERM or the loss of the pool. What is quick to check comes before the pool's slow start."""
    if not settings.api_key and not is_loopback(settings.host):
        raise SetupError(f"serving on {settings.host} needs --api-key; without one, only loopback is allowed")
    if not settings.in_process:
        settings = settings.model_copy(update={"pool": settings.pool or DEFAULT_POOL})
    with contextlib.ExitStack() as stack:
        _lock_state(settings, stack)
        listener = stack.enter_context(_bind(settings))
        session = Session.launch(settings, stack)
        files = FileStore(settings.state_dir / "files", settings.file_lifetime_s)
        batches, jobs = Batches(settings, files), _open_jobs(settings, session, stack)
        stack.enter_context(Dispatcher(settings, batches, files, jobs).running(session.client))
        history = History()
        stack.enter_context(history.sampling(session.client))
        host, port = listener.getsockname()[:2]
        log.warning("Serving %s at http://%s:%d", settings.model, f"[{host}]" if ":" in host else host, port)
        _HttpServer(_build_app(settings, session, files, batches, history), session.client).run([listener])
        failure = session.client.failure  # Closing the pool would give it one.
    if failure:
        raise SetupError(f"{str(failure).rstrip('.')}. Unfinished batches go on when the server next starts.")


class _HttpServer(uvicorn.Server):
    """Stops once its pool can never work again, so that whatever started it can start it anew."""

    def __init__(self, app: FastAPI, pool: PoolClient) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
        self._pool = pool
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._pool.failure is not None


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """As it stops, uvicorn says how many requests it cuts off, and would then print a stack for each."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _open_jobs(settings: Settings, session: Session, stack: contextlib.ExitStack) -> Jobs:
    if settings.in_process:
        return stack.enter_context(contextlib.closing(ThreadJobs(session, settings.max_jobs)))
    from .ray_jobs import RayJobs  # Only a server on Ray may import it.

    return RayJobs(settings.pool or DEFAULT_POOL)


def _lock_state(settings: Settings, stack: contextlib.ExitStack) -> None:
    try:
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        fcntl.flock(stack.enter_context((settings.state_dir / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        cause = "another server uses it" if isinstance(error, BlockingIOError) else error.strerror
        raise SetupError(f"cannot use the state folder {settings.state_dir}: {cause}") from None


def _bind(settings: Settings) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise SetupError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from None
    return listener


def _build_app(settings: Settings, session: Session, files: FileStore, batches: Batches, history: History) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages load scripts from elsewhere
    app.add_middleware(Gate, settings=settings)
    inference = Inference(session.pipeline, settings)
    app.include_router(inference.router)
    app.include_router(storage_router(files, batches))
    app.include_router(page_router(history, files, batches))
    for kind in (RequestError, SetupError, RequestValidationError, HTTPException, OSError, ClientDisconnect):
        app.add_exception_handler(kind, partial(_explain, settings))
    model: Json = {"id": session.pipeline.model_name, "object": "model", "created": 0, "owned_by": "prefill-pool"}
    model |= {"media": session.pipeline.kinds, "fingerprint": inference.system_fingerprint}
    model["max_queued_requests"] = settings.max_queued_requests

    @app.get("/v1/models")
    def list_models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    def get_model(name: str) -> Json:
        session.pipeline.check_model(name)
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
    """Every error in OpenAI's form."""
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
