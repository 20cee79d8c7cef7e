"""Starts a Ray of our own on this machine: on loopback, quiet, and gone when this process is.

`ray.init` has no options for some of that, so this module, and no other, uses names that are private to Ray.
"""

import contextlib
import inspect
import os
import pkgutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ray

from ...configs.environment import environment
from ...configs.errors import SetupError
from ...configs.quiet import quiet_head_environment, ray_token_mode
from .remains import Remains

_OBJECT_STORE_BYTES = 1 << 30
# Ray would remember the latest 100,000 calls for its dashboard, which takes about 200 MB.
_SHORT_HISTORY = {"RAY_task_events_max_num_task_in_gcs": "2000"}


@contextlib.contextmanager
def private_ray(job_server: bool, verbose: bool, options: Mapping[str, Any]) -> Iterator[None]:
    """Starts Ray with these options of `ray.init`. The caller shuts it down before leaving."""
    with Remains(keeps_logs=verbose) as remains:
        with (
            _adjusted_ray(verbose),
            remains.noting_daemons(),
            environment(quiet_head_environment(remains.folder) | remains.variables | _SHORT_HISTORY),
        ):
            ray.init(
                "local",
                include_dashboard=job_server,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=str(remains.folder),
                **options,
            )
        yield


@contextlib.contextmanager
def _adjusted_ray(verbose: bool) -> Iterator[None]:
    """Holds every use of a private name, and changes Ray only while it starts."""
    os.environ.update(ray_token_mode())  # It stays, since Ray reads its variables again as it connects.
    ray._config.initialize("")  # Ray first read them on import.
    # The token must be made in the user's real home, where Ray's own commands look for it. If that
    # cannot be written, `ray.init` makes one in the private home.
    ensure_token = _private("authentication.authentication_token_setup", "ensure_token_if_auth_enabled")
    with contextlib.suppress(RuntimeError, OSError), contextlib.nullcontext() if verbose else _muted_stderr():
        ensure_token()
    node_options = _private("parameter", "RayParams")
    if "dashboard_agent_listen_port" not in inspect.signature(node_options).parameters:
        raise _gone("RayParams.dashboard_agent_listen_port")
    with (
        # Unless this names a live process, Ray ends a child of process 1 whose raylet dies. Workers get their own.
        environment({"RAY_RAYLET_PID": str(os.getpid())}),
        # This keeps Ray on loopback. Its public variable is read on import, before we know whether to join or start.
        _replaced("ray_constants", "ENABLE_RAY_CLUSTER", False),
        # Jobs go through an agent, whose usual port another Ray on this machine may hold.
        _replaced("parameter", "RayParams", partial(node_options, dashboard_agent_listen_port=0)),
        # Ray would print each death of a worker at length, and on stdout.
        contextlib.nullcontext() if verbose else _replaced("worker", "listen_error_messages", lambda *_: None),
    ):
        yield


def _private(module: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"ray._private.{module}:{name}")
    except (ImportError, AttributeError):
        raise _gone(f"ray._private.{module}.{name}") from None


def _gone(name: str) -> SetupError:
    return SetupError(
        f"Ray {ray.__version__} has no {name}, which prefill-pool needs to start a Ray of its own: "
        "install ray==2.61.*, or run `ray start --head` and give its --address"
    )


@contextlib.contextmanager
def _replaced(module: str, name: str, value: object) -> Iterator[None]:
    original, namespace = _private(module, name), pkgutil.resolve_name(f"ray._private.{module}")
    setattr(namespace, name, value)
    try:
        yield
    finally:
        setattr(namespace, name, original)


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    """Silences Ray's C++, which heeds no log level before Ray has started."""
    with os.fdopen(os.dup(2)) as original, Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
