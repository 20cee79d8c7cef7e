"""Connects this process to Ray: the one that it is already in, a named cluster, or a private one.

A user's Ray must be the same version as their cluster's, so joining one relies on Ray's public API alone.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import ray

from ...configs.errors import SetupError

NAMESPACE = "prefill-pool"

_lock = threading.Lock()
_users = 0
_connection = contextlib.ExitStack()


@contextlib.contextmanager
def ray_connection(address: str | None, job_server: bool = False, verbose: bool = False) -> Iterator[None]:
    """A process has one connection, which its pools share. The last to leave ends what the first started."""
    global _users
    try:
        with _lock:
            _users += 1
            if not ray.is_initialized():
                # Ray's processes die with the thread that started them, so that is one of ours.
                owner = _connection.enter_context(ThreadPoolExecutor(1, "ray-owner"))
                started = _connection.enter_context(contextlib.ExitStack())  # is closed after Ray has shut down
                _connection.callback(lambda: owner.submit(ray.shutdown).result())
                owner.submit(_connect, address or inherited_address() or "local", started, job_server, verbose).result()
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _connection.close()


def check_ray() -> None:
    """Raises `SetupError` once the Ray that this process is connected to is gone."""


def inherited_address() -> str | None:
    """Ray tells a job the address of any one Ray on its machine, so a job asks the raylet that it runs under."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        for parent in psutil.Process().parents():
            if address := _raylet_address(parent):
                return address
    return os.environ.get("RAY_ADDRESS")


def _connect(address: str, started: contextlib.ExitStack, job_server: bool, verbose: bool) -> None:
    level = logging.INFO if verbose else logging.ERROR
    options: dict[str, Any] = {"namespace": NAMESPACE, "logging_level": level, "log_to_driver": verbose}
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    if address == "local":
        from .private_ray import private_ray

        started.enter_context(private_ray(job_server, verbose, options))
        return
    if address == "auto":
        _refuse_to_guess()
    try:
        ray.init(address, **options)
    except Exception as error:
        raise SetupError(f"cannot join the Ray cluster at {address}: {error}") from None


def _refuse_to_guess() -> None:
    """Among several, Ray prefers the last that `ray start` made, and otherwise takes any."""
    running = {address for process in psutil.process_iter() if (address := _raylet_address(process))}
    if len(running) > 1 and _last_started_address() not in running:
        raise SetupError(f"several Rays run on this machine ({', '.join(sorted(running))}): name one with --address")


def _last_started_address() -> str | None:
    """`ray start` leaves it in this file, as the documentation of `ray.init` says."""
    note = Path(os.environ.get("RAY_TMPDIR", os.environ.get("TMPDIR", "/tmp")), "ray", "ray_current_cluster")
    return note.read_text().strip() if note.exists() else None


def _raylet_address(process: psutil.Process) -> str | None:
    """The address of the cluster that this process belongs to, if it is a raylet: Ray's daemon on each node."""
    with contextlib.suppress(psutil.Error):
        for flag in process.cmdline() if process.name() == "raylet" else []:
            if flag.startswith("--gcs-address="):
                return flag.partition("=")[2]
    return None
