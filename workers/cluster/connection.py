"""Connects this process to Ray: the one that it is already in, a named cluster, or a private one.

A user's Ray must be the same version as their cluster's, so joining one relies on Ray's public API alone.
"""

import atexit
import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import ray

from ...configs.errors import SetupError
from ...configs.quiet import environment
from .liveness import Liveness, find_daemons

log = logging.getLogger(__name__)

NAMESPACE = "prefill-pool"

_GCS_PATIENCE = "RAY_gcs_rpc_server_reconnect_timeout_s"  # After so long without a GCS, Ray ends the process with 1.
_DEFAULT_GCS_PATIENCE_S = 60
_CLUSTERS_ALLOWED = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # With 0, as in a private Ray's jobs, Ray stays on loopback.
_SHUTDOWN_TIMEOUT_S = 15

_lock = threading.Lock()
_users = 0
_connection = contextlib.ExitStack()
_liveness = Liveness()
_is_stranded = False  # in a lost Ray that this process cannot leave


@contextlib.contextmanager
def ray_connection(address: str | None, job_server: bool = False, verbose: bool = False) -> Iterator[None]:
    """A process has one connection, which its pools share. The last to leave ends what the first started."""
    global _users, _liveness
    try:
        with _lock:
            _users += 1
            if not _is_stranded and (_users == 1 or not ray.is_initialized()):
                _liveness, is_private = Liveness(), False
                if not ray.is_initialized():
                    address = address or inherited_address() or "local"
                    is_private = address == "local"
                    _connection.enter_context(_on_own_thread(_connected(address, job_server, verbose)))
                # A cluster may start its GCS again. We give up just before Ray does.
                patience_s = 0 if is_private else 0.8 * float(os.environ.get(_GCS_PATIENCE, _DEFAULT_GCS_PATIENCE_S))
                _connection.enter_context(_liveness.watching(find_daemons(patience_s)))
        check_ray()
        yield
    except Exception:
        _liveness.look_now()
        check_ray()  # Whatever failed then failed for that reason.
        raise
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _connection.close()


def check_ray() -> None:
    """Raises `SetupError` once the Ray that this process is connected to is gone.

    Call it before whatever may reach the object store: if that has died, Ray ends the process with 1, and says nothing.
    """
    _liveness.look_unless_fresh()
    if _liveness.loss:
        raise SetupError(_liveness.loss) from None


def inherited_address() -> str | None:
    """Ray tells a job the address of any one Ray on its machine, so a job asks the raylet that it runs under."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        for parent in psutil.Process().parents():
            if address := _raylet_address(parent):
                return address
    return os.environ.get("RAY_ADDRESS")


@contextlib.contextmanager
def _on_own_thread(connection: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Ray's processes die with the thread that started them, and no Ctrl-C may break into its start or its end."""
    entered, released = Future[None](), threading.Event()

    def hold() -> None:
        try:
            with connection:
                entered.set_result(None)
                released.wait()
        except BaseException as error:
            if entered.done():
                log.debug("Ray did not shut down cleanly", exc_info=error)
            else:
                entered.set_exception(error)

    owner = threading.Thread(target=hold, name="ray-owner", daemon=True)
    owner.start()
    try:
        entered.result()
        yield
    finally:
        released.set()
        owner.join(_SHUTDOWN_TIMEOUT_S)
        if owner.is_alive():
            atexit.unregister(ray.shutdown)  # It would wait for that thread.


@contextlib.contextmanager
def _connected(address: str, job_server: bool, verbose: bool) -> Iterator[None]:
    level = logging.INFO if verbose else logging.CRITICAL
    options: dict[str, Any] = {"namespace": NAMESPACE, "logging_level": level, "log_to_driver": verbose}
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    # Older Rays print this tip at each start. It concerns GPUs that Ray hands out, and we take none from it.
    warnings.filterwarnings("ignore", "Tip: In future versions of Ray, Ray will no longer override", FutureWarning)
    if address == "auto":
        _refuse_to_guess()
    with contextlib.ExitStack() as stack:
        try:
            with environment({_GCS_PATIENCE: str(10**8)}):  # `check_ray` takes over from it.
                if address == "local":
                    from .private_ray import private_ray

                    stack.enter_context(private_ray(job_server, verbose, options))
                else:
                    ray.init(_kept_on_loopback(address), **options)
        except SetupError:
            raise
        except Exception as error:
            what = "start Ray (--verbose keeps logs)" if address == "local" else f"join the Ray cluster at {address}"
            raise SetupError(f"cannot {what}: {' '.join(str(error).split())}") from None
        else:
            yield
        finally:
            _disconnect(address)


def _disconnect(address: str) -> None:
    """A child of process 1, such as a service, would exit with 1 on saying goodbye to a cluster's dead raylet."""
    global _is_stranded
    if _liveness.loss and address != "local" and os.getppid() == 1:
        _is_stranded = True
        atexit.unregister(ray.shutdown)
    else:
        ray.shutdown()


def _refuse_to_guess() -> None:
    """Among several Rays on one machine, Ray prefers the last that `ray start` made, and otherwise takes any."""
    running = _running_addresses()
    if len(running) > 1 and _last_started_address() not in running:
        raise SetupError(f"several Rays run on this machine ({', '.join(sorted(running))}): name one with --address")


def _kept_on_loopback(address: str) -> str:
    """Ray swaps 127.0.0.1 for this machine's outer address, where no private Ray listens. It keeps this spelling."""
    running = _running_addresses()
    meant = next(iter(running)) if address == "auto" and len(running) == 1 else address
    if meant in running and meant.startswith("127.0.0.1:") and os.environ.get(_CLUSTERS_ALLOWED) != "0":
        return meant.replace("127.0.0.1", "[::ffff:127.0.0.1]")
    return address


def _running_addresses() -> set[str]:
    return {address for process in psutil.process_iter() if (address := _raylet_address(process))}


def _last_started_address() -> str | None:
    """`ray start` leaves its address in this file, as the documentation of `ray.init` says."""
    note = Path(os.environ.get("RAY_TMPDIR", os.environ.get("TMPDIR", "/tmp")), "ray", "ray_current_cluster")
    return note.read_text().strip() if note.exists() else None


def _raylet_address(process: psutil.Process) -> str | None:
    """The address of the cluster that this process belongs to, if it is a raylet: Ray's daemon on each node."""
    with contextlib.suppress(psutil.Error):
        for flag in process.cmdline() if process.name() == "raylet" else []:
            if flag.startswith("--gcs-address="):
                return flag.partition("=")[2]
    return None
