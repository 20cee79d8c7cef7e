"""What keeps the product working when Ray changes its private parts. No test here starts Ray."""

import ast
import contextlib
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
import yaml

from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.quiet import quiet_head_environment
from prefill_pool.workers.cluster import connection, liveness
from prefill_pool.workers.cluster.connection import check_ray, ray_connection
from prefill_pool.workers.cluster.liveness import Daemon
from tests.support.processes import wait_for
from tests.test_layout import ROOT, SOURCES, imports


@pytest.fixture
def inits(monkeypatch, tmp_path):
    """The addresses given to `ray.init`, in a process that seems to have no Ray, even if other tests share one."""
    addresses = []
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray, "init", lambda address, **_: addresses.append(address))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(connection, "find_daemons", lambda _: [])
    monkeypatch.setattr(connection, "_liveness", connection.Liveness())
    monkeypatch.setattr(connection, "_users", 0)
    monkeypatch.setattr(connection, "_connection", contextlib.ExitStack())
    return addresses


def test_only_one_module_uses_names_that_are_private_to_ray():
    def is_private(name):
        package, *parts = name.split(".")
        return package == "ray" and any(part.startswith("_") and not part.endswith("__") for part in parts)

    def names(path):
        yield from imports(path)
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.Attribute):
                yield ast.unparse(node)
            elif isinstance(node, ast.Constant):
                yield str(node.value)

    assert [path for path in SOURCES if any(map(is_private, names(path)))] == [Path("workers/cluster/private_ray.py")]


def test_joining_a_cluster_does_not_load_that_module():
    script = """
import sys, ray
from prefill_pool.workers.client import ray_connection
ray.init = lambda address, **options: print(address)
sys.modules[ray_connection.__module__].find_daemons = lambda _: []
with ray_connection("127.0.0.1:6390"):
    print([name for name in sys.modules if name.endswith("private_ray")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "127.0.0.1:6390\n[]\n"


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.authentication.authentication_token_setup.ensure_token_if_auth_enabled",
        "ray._private.parameter.RayParams",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.worker.listen_error_messages",
    ],
)
def test_a_ray_that_lacks_a_private_name_is_not_started_and_the_error_says_what_to_do(inits, monkeypatch, name):
    monkeypatch.delattr(name)
    with pytest.raises(SetupError, match=f"Ray {ray.__version__} has no {name}.*--address"), ray_connection(None):
        pass
    with ray_connection("127.0.0.1:6390"):
        assert inits == ["127.0.0.1:6390"]


def test_a_ray_that_lacks_a_private_option_is_not_started(inits, monkeypatch):
    monkeypatch.setattr("ray._private.parameter.RayParams", lambda num_cpus: None)
    with pytest.raises(SetupError, match=r"has no RayParams\.dashboard_agent_listen_port"), ray_connection(None):
        pass
    assert not inits


def test_among_several_rays_only_the_last_that_ray_start_made_is_joined_unnamed(inits, monkeypatch, tmp_path):
    def raylet(port):
        return SimpleNamespace(name=lambda: "raylet", cmdline=lambda: ["raylet", f"--gcs-address=127.0.0.1:{port}"])

    monkeypatch.setattr(psutil, "process_iter", lambda: [raylet(7001), raylet(7002)])
    with pytest.raises(SetupError, match=r"several Rays.*7001.*7002"), ray_connection("auto"):
        pass
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray" / "ray_current_cluster").write_text("127.0.0.1:7002")
    with ray_connection("auto"):
        assert inits == ["auto"]
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    monkeypatch.setattr(psutil, "process_iter", lambda: [raylet(7001)])
    with ray_connection("auto"):
        assert inits[-1] == "[::ffff:127.0.0.1]:7001"  # which Ray does not swap for the machine's outer address


def test_a_ray_job_starts_its_own_pool_on_the_ray_that_it_runs_under_whatever_address_it_was_told(inits, monkeypatch):
    raylet = SimpleNamespace(name=lambda: "raylet", cmdline=lambda: ["raylet", "--gcs-address=127.0.0.1:7001"])
    monkeypatch.setattr(psutil.Process, "parents", lambda _: [raylet])
    monkeypatch.setattr(psutil, "process_iter", list)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:7002")
    with ray_connection(None):
        assert inits == ["127.0.0.1:7001"]


def test_a_ray_that_fails_to_start_is_a_setup_error_and_leaves_no_folder(inits, monkeypatch):
    folders = []

    def time_out(address, _temp_dir, **_):
        folders.append(Path(_temp_dir))
        raise Exception("The current node timed out\nduring startup.")

    monkeypatch.setattr(ray, "init", time_out)
    with pytest.raises(SetupError, match=r"cannot start Ray.*timed out during"), ray_connection(None):
        pass
    assert not folders[0].exists()


def test_a_clusters_gcs_is_waited_for_nearly_as_long_as_ray_would_and_its_raylet_not_at_all(inits, monkeypatch):
    monkeypatch.setattr(liveness, "_KNOCK_INTERVAL_S", 0.01)
    for patience_s, lost in [("1000", "raylet .* has died"), ("0.1", "GCS .* has not answered")]:
        monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", patience_s)
        with socket.create_server(("127.0.0.1", 0)) as gcs, socket.create_server(("127.0.0.1", 0)) as raylet:
            daemons = [("GCS", *gcs.getsockname()), Daemon("raylet", *raylet.getsockname())]
            monkeypatch.setattr(connection, "find_daemons", lambda s, d=daemons: [Daemon(*d[0], s), d[1]])
            with pytest.raises(SetupError, match=lost), ray_connection("127.0.0.1:6390"):
                gcs.close()
                if "raylet" in lost:
                    raylet.close()
                wait_for(check_ray, timeout_s=30)


def test_a_raylet_that_has_just_died_is_noticed_before_ray_is_called(inits, monkeypatch):
    monkeypatch.setattr(liveness, "_KNOCK_INTERVAL_S", 1000)
    monkeypatch.setattr(liveness, "_FRESH_LOOK_S", 0)
    with socket.create_server(("127.0.0.1", 0)) as raylet:
        monkeypatch.setattr(connection, "find_daemons", lambda _: [Daemon("raylet", *raylet.getsockname())])
        with ray_connection("127.0.0.1:6390"):
            raylet.close()
            with pytest.raises(SetupError, match=r"raylet .* has died"):
                check_ray()


@pytest.mark.parametrize("given, kept", [("", ".cache"), ("~/elsewhere", "elsewhere")])
def test_a_private_rays_processes_keep_the_users_cache_folder(monkeypatch, tmp_path, given, kept):
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_CACHE_HOME", given)
    assert quiet_head_environment(tmp_path)["XDG_CACHE_HOME"] == str(tmp_path / "user" / kept)


def test_a_private_ray_demands_a_token_that_only_its_user_can_read(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    (token := tmp_path / ".ray/auth_token").parent.mkdir()
    token.touch(0o644)
    assert quiet_head_environment(tmp_path)["RAY_AUTH_MODE"] == "token" and not token.stat().st_mode & 0o077


@pytest.mark.parametrize(
    "given, mode",
    [({}, "None"), ({"RAY_AUTH_TOKEN": "t"}, "token"), ({"RAY_AUTH_TOKEN": "t", "RAY_AUTH_MODE": "k8s"}, "k8s")],
)
def test_a_user_who_has_a_token_sends_it_to_a_cluster(tmp_path, given, mode):
    script = "import os, prefill_pool.workers; print(os.environ.get('RAY_AUTH_MODE'))"
    assert subprocess.check_output([sys.executable, "-c", script], env=given | {"HOME": tmp_path}).split() == [
        mode.encode()
    ]


def test_the_kubernetes_manifest_demands_the_token_of_a_ray_that_is_the_images():
    spec = yaml.safe_load((ROOT / "deploy/kubernetes/ray-cluster.yaml").read_text())["spec"]
    assert spec["authOptions"] == {"mode": "token"}
    assert f"ray=={spec['rayVersion']}\n" in (ROOT / "deploy/Dockerfile").read_text()
