"""Connects this process to Ray: the one that it is already in, a named cluster, or a private one."""

import contextlib
import logging
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

import psutil
import ray
from ray._private import node, parameter, ray_constants, services, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from ...configs.errors import SetupError
from ...configs.quiet import quiet_head_environment

NAMESPACE = "prefill-pool"
_OBJECT_STORE_BYTES = 1 << 30
_AGENT_POLL_S = 0.02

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
                home = Path(_connection.enter_context(tempfile.TemporaryDirectory(prefix="prefill-pool-")))
                _connection.callback(lambda: owner.submit(ray.shutdown).result())
                address = address or inherited_address() or "local"
                # Ray would print each death of a worker at length, and on stdout.
                with contextlib.nullcontext() if verbose else patch.object(worker, "listen_error_messages"):
                    owner.submit(_connect, address, home, job_server, verbose).result()
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _connection.close()


def inherited_address() -> str | None:
    """Ray tells a job the address of any one Ray on its machine, so a job asks the raylet that it runs under."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        for parent in psutil.Process().parents():
            if parent.name() == "raylet":
                return next(flag for flag in parent.cmdline() if flag.startswith("--gcs-address=")).partition("=")[2]
    return os.environ.get("RAY_ADDRESS")


def _refuse_to_guess() -> None:
    """Among several, Ray prefers the last that `ray start` made, and otherwise takes any."""
    running = services.find_gcs_addresses()
    if len(running) > 1 and services.find_bootstrap_address(None) not in running:
        raise SetupError(f"several Rays run on this machine ({', '.join(sorted(running))}): name one with --address")


def _connect(address: str, private_home: Path, job_server: bool, verbose: bool) -> None:
    level = logging.INFO if verbose else logging.ERROR
    options: dict[str, Any] = {"namespace": NAMESPACE, "logging_level": level, "log_to_driver": verbose}
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    if address == "auto":
        _refuse_to_guess()
    if address != "local":
        try:
            ray.init(address, **options)
        except Exception as error:
            raise SetupError(f"cannot join the Ray cluster at {address}: {error}") from None
        return
    with contextlib.nullcontext() if verbose else _muted_stderr():
        ensure_token_if_auth_enabled()  # in the user's real home, where Ray's own commands look for it
    watcher = _connection.enter_context(_watcher(private_home))
    # The dashboard and the monitors of logs and demand add a third to a start, and serve only jobs and debugging.
    is_bare = not (job_server or verbose)
    node_options: dict[str, Any] = {  # that `ray.init` does not take
        "no_monitor": is_bare,
        "include_log_monitor": not is_bare,
        "dashboard_agent_listen_port": 0,  # jobs go through this agent, whose usual port another Ray may hold
    }
    with (
        _naming_agents(watcher),
        _environment(quiet_head_environment(private_home)),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read from its variable on import, long past
        patch.object(parameter, "RayParams", partial(parameter.RayParams, **node_options)),
        patch.object(node.Node, "start_api_server") if is_bare else contextlib.nullcontext(),
    ):
        ray.init("local", include_dashboard=job_server, object_store_memory=_OBJECT_STORE_BYTES, **options)


@contextlib.contextmanager
def _watcher(private_home: Path) -> Iterator[IO[bytes]]:
    """If this process is killed, ends the processes whose ids were written to it."""
    script = 'kill -9 $(cat); rm -r "$0"'  # its input ends when this process does
    command = ["sh", "-c", script, str(private_home)]
    with subprocess.Popen(
        command, 0, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as shell:
        assert shell.stdin
        try:
            yield shell.stdin
        finally:
            shell.kill()


@contextlib.contextmanager
def _naming_agents(watcher: IO[bytes]) -> Iterator[None]:
    """As soon as each starts. Ray's agents outlive a killed driver by a minute, reporting the death to the dead."""
    over, named = threading.Event(), set[int]()

    def name_agents() -> None:
        is_last = False
        while not is_last:
            is_last = over.wait(_AGENT_POLL_S)
            with contextlib.suppress(psutil.Error):
                raylets = [child for child in psutil.Process().children() if child.name() == "raylet"]
                for child in (child for raylet in raylets for child in raylet.children() if child.pid not in named):
                    if "agent" in " ".join(child.cmdline()[:3]).lower():
                        named.add(child.pid)
                        watcher.write(b"%d\n" % child.pid)

    with ThreadPoolExecutor(1) as beside:
        beside.submit(name_agents)
        try:
            yield
        finally:
            over.set()


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    """For Ray's C++, which heeds no log level before Ray has started."""
    with os.fdopen(os.dup(2)) as original, Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
