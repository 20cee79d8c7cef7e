"""Keeps OpenVINO and Ray from contacting hosts that the user did not name, and from needless noise."""

import os
from pathlib import Path


def silence_libraries() -> None:
    """Must run before either is imported. Child processes inherit it."""
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="")
    # Ray would print a stack on SIGTERM, and remove the program's own handler when it shuts down.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    # A cluster would send us a dead raylet's last 20 log lines, which stay in its own log.
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "^Raylet is terminated")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # gRPC would remark on each daemon that says goodbye.


def quiet_head_environment(private_home: Path) -> dict[str, str]:
    """The variables to start a one-machine Ray head under.

    Even with usage statistics off, a head asks cloud metadata addresses where it runs, unless its home folder
    holds a bootstrap file. So it gets a home of its own, which leads back to the user's Ray token and caches.
    """
    from huggingface_hub.constants import HF_HOME

    (private_home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"HOME": str(private_home), "HF_HOME": HF_HOME, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    variables["XDG_CACHE_HOME"] = str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute())
    if (token := Path.home() / ".ray" / "auth_token").exists():
        variables["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    return variables
