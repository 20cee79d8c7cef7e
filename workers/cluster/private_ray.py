"""Starts a Ray of our own on this machine: on loopback, quiet, and gone when this process is.

`ray.init` has no options for some of that, so this module, and no other, uses names that are private to Ray.
"""

import contextlib
import inspect
import logging
import os
import pkgutil
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import psutil
import ray

from ...configs.errors import SetupError
from ...configs.polling import polling
from ...configs.quiet import environment, quiet_head_environment, ray_token_mode

log = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 1 << 30
# Ray would remember the latest 100,000 calls for its dashboard, which takes about 200 MB.
_SHORT_HISTORY = {"RAY_task_events_max_num_task_in_gcs": "2000"}
_POLL_S = 0.02
_LONGEST_PARENT = 22  # A socket's path has 103 bytes at most, of which the folder's name takes 13 and Ray 68.
# Its input ends when this process does. The pause is for workers, which may still write while they end.
_WATCHER = 'kill -9 $(cat); [ -z "$0" ] || { sleep 1; rm -rf "$0"; }'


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


class Remains:
    """Removes Ray's folder and daemons when the block ends. If this process is killed first, a shell does."""

    def __init__(self, keeps_logs: bool) -> None:
        self._keeps_logs = keeps_logs
        self._daemons: set[psutil.Process] = set()
        parent = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute()
        parent = parent if len(bytes(parent)) <= _LONGEST_PARENT else Path("/tmp")
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir=parent))
        # Ray's processes leave temporary files too. They go in the folder, unless that moves them to another place.
        self.variables = {"TMPDIR": str(self.folder)} if parent == Path(tempfile.gettempdir()) else {}
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER, "" if keeps_logs else self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
            start_new_session=True,
        )
        if keeps_logs:
            log.warning("Ray's logs are kept in %s/session_latest/logs", self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for daemon in self._daemons:
            with contextlib.suppress(psutil.Error):
                for process in [daemon, *daemon.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        if not self._keeps_logs:
            shutil.rmtree(self.folder, ignore_errors=True)
        with self._watcher:
            if self._keeps_logs or not self.folder.exists():  # Otherwise, it tries again.
                self._watcher.kill()

    def noting_daemons(self) -> contextlib.AbstractContextManager[None]:
        """Notes each daemon as soon as it starts, since Ray's agents would outlive their raylet by a minute."""

        def note_all() -> None:
            with contextlib.suppress(psutil.Error, OSError):  # The watcher may have been killed.
                self._note_new_daemons()

        return polling(note_all, _POLL_S)

    def _note_new_daemons(self) -> None:
        """The daemons are this process's descendants that were told of a session in the folder."""
        assert self._watcher.stdin
        for process in set(psutil.Process().children(recursive=True)) - self._daemons:
            with contextlib.suppress(psutil.Error):
                if f"{self.folder}/session_" in " ".join(process.cmdline()):
                    self._daemons.add(process)
                    if "agent" in " ".join(process.cmdline()[:3]).lower():  # The others end with their parents.
                        self._watcher.stdin.write(b"%d\n" % process.pid)
