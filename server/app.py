"""The server: a named pool or an engine in this process, and the routes around it."""

import contextlib
import fcntl
import logging
import socket
from importlib.resources import files as package_files
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from ..api.session import Session
from ..cache.redis_link import is_loopback
from ..configs.errors import RequestError, SetupError, describe
from ..configs.settings import Settings
from ..pipeline.responses import Json
from .batches import Batches, Jobs
from .files import FileStore
from .gate import Gate, refusal
from .inference import Inference
from .metrics import Metrics
from .storage import storage_router
from .thread_jobs import ThreadJobs

log = logging.getLogger(__name__)

DEFAULT_POOL = "default"


def serve(settings: Settings) -> None:
    """Until SIGINT or SIGTERM. What is quick to check comes before the pool's slow start."""
    if not settings.api_key and not is_loopback(settings.host):
        raise SetupError(f"serving on {settings.host} needs --api-key; without one, only loopback is allowed")
    if not settings.in_process:
        settings = settings.model_copy(update={"pool": settings.pool or DEFAULT_POOL})
    with contextlib.ExitStack() as stack:
        _lock_state(settings, stack)
        listener = stack.enter_context(_bind(settings))
        session = Session.launch(settings, stack)
        files = FileStore(settings.state_dir / "files", settings.file_lifetime_s)
        jobs = _open_jobs(settings, session, stack)
        batches = stack.enter_context(contextlib.closing(Batches(settings, files, jobs)))
        host, port = listener.getsockname()[:2]
        log.warning("Serving %s at http://%s:%d", settings.model, f"[{host}]" if ":" in host else host, port)
        app = _build_app(settings, session, files, batches)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])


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


def _build_app(settings: Settings, session: Session, files: FileStore, batches: Batches) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages load scripts from elsewhere
    app.add_middleware(Gate, settings=settings)
    inference = Inference(session.pipeline, settings)
    app.include_router(inference.router)
    app.include_router(storage_router(files, batches))
    for kind in (RequestError, SetupError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _explain)
    model: Json = {"id": settings.model, "object": "model", "created": 0, "owned_by": "prefill-pool"}
    model |= {"media": session.pipeline.kinds, "fingerprint": inference.system_fingerprint}
    model["max_queued_requests"] = settings.max_queued_requests

    @app.get("/v1/models")
    def list_models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    def get_model(name: str) -> Json:
        session.pipeline.check_model(name)
        return model

    @app.get("/health")
    def health() -> Response:
        ready = session.client.has_ready_worker()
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

    @app.get("/")
    def stats_page() -> Response:
        policy = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"
        page = (package_files("prefill_pool.server") / "page.html").read_bytes()
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    return app


def _explain(_: Request, error: Exception) -> Response:
    """Every error in OpenAI's form."""
    if isinstance(error, RequestValidationError):
        error = RequestError(describe(error))
    elif isinstance(error, HTTPException):
        error = RequestError(error.detail, error.status_code)
    return refusal(error if isinstance(error, RequestError) else RequestError(str(error), 503, "pool_unavailable"))
