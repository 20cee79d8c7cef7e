"""Variables that keep OpenVINO and Ray from contacting hosts that the user did not name, and from needless noise."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

_TOKEN_VARIABLES = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}


def silence_libraries() -> None:
    """Must run before either is imported. Child processes inherit it."""
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="")
    # Ray would print a stack on SIGTERM, and remove the program's own handler when it shuts down.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    # A cluster would send us a dead raylet's last 20 log lines, which stay in its own log.
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "^Raylet is terminated")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # gRPC would remark on each daemon that says goodbye.
    # Older Rays send a token only if they are told to on import. A cluster that wants none ignores it.
    with contextlib.suppress(OSError, RuntimeError):  # The user's home may be closed, or not exist.
        if "ray" not in sys.modules and (_TOKEN_VARIABLES & {*os.environ} or _token_path().exists()):
            os.environ.update(ray_token_mode())


def ray_token_mode() -> dict[str, str]:
    """Without this variable, an older Ray runs the jobs of anyone who can reach it."""
    return {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE") or "token"}


def quiet_head_environment(private_home: Path) -> dict[str, str]:
    """The variables to start a one-machine Ray head under.

    Even with usage statistics off, a head asks cloud metadata addresses where it runs, unless its home folder
    holds a bootstrap file. So it gets a home of its own, which leads back to the user's Ray token and caches.
    """
    from huggingface_hub.constants import HF_HOME

    (private_home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"HOME": str(private_home), "HF_HOME": HF_HOME, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    variables["XDG_CACHE_HOME"] = str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute())
    if (token := _token_path()).exists():
        with contextlib.suppress(OSError):  # Older Rays make it readable by all.
            token.chmod(0o600)
        variables["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    return variables | ray_token_mode()


def _token_path() -> Path:
    return Path.home() / ".ray" / "auth_token"


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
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
