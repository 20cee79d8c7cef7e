"""Ray's own autoscaler, whose fake provider starts each node as processes on this machine."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from prefill_pool.configs.quiet import quiet_head_environment
from tests.support.cluster import RAY
from tests.support.processes import wait_for
from tests.support.samples import chat, image
from tests.support.server import Server

pytestmark = [pytest.mark.thorough, pytest.mark.namespaces, pytest.mark.redis_server, pytest.mark.timeout(600)]

HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # as the provider expects it
# By its own type, it would need a file of defaults that Ray's wheel lacks.
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
CONFIG = {
    "cluster_name": "fake",
    "max_workers": 2,
    "idle_timeout_minutes": 0.1,
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "node": {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}, "max_workers": 2},
    },
    "provider": {"type": "external", "module": PROVIDER, "launch_multiple": True, "head_node_id": HEAD_ID}
    | dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{name}_commands": [] for name in COMMANDS},
}


def nodes():
    time.sleep(0.5)
    return sum(process.name() == "raylet" and process.status() != "zombie" for process in psutil.process_iter()) - 1


def test_a_backlog_brings_nodes_and_they_go_when_the_pool_is_idle_or_dead(tiny_model, tmp_path, monkeypatch):
    if os.getpid() > 10:  # Nothing leaves these namespaces, and all in them ends with the test.
        inside = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        pytest_there = [sys.executable, "-m", "pytest", "-qs", "-m", "", "-p", "no:cacheprovider", "--tb=short", name]
        command = [*inside, 'ip link set lo up && "$@"; exit', "sh", *pytest_there]
        assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0
        return
    with tempfile.TemporaryDirectory(prefix="pp", ignore_cleanup_errors=True) as home:  # short, for Ray's sockets
        for name, value in (
            quiet_head_environment(Path(home)) | {"RAY_TMPDIR": home, "RAY_AUTH_TOKEN": "t" * 32}
        ).items():
            monkeypatch.setenv(name, value)
        (config := tmp_path / "cluster.json").write_text(json.dumps(CONFIG))
        faked = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        faked |= {"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
        head = [
            RAY,
            "start",
            "--head",
            "--num-cpus=0",
            f"--object-store-memory={10**8}",
            f"--autoscaling-config={config}",
        ]
        subprocess.run(head, env=os.environ | faked, check=True, stdout=subprocess.DEVNULL)
        assert nodes() == 0

        settings = {"address": "127.0.0.1:6379", "min_workers": 0, "max_workers": 2, "scale_down_after_s": 15}
        server = Server(tiny_model, tmp_path / "state", max_running=1, **settings).start()
        wait_for(lambda: nodes() == 0)
        assert server.http.get("/health").is_success
        bodies, workers = [chat(image(number), "What?", max_tokens=10) for number in range(200)], set()
        for _ in range(10):  # The backlog must last until the second node has a worker, however slowly that starts.
            batch = server.create_batch(tmp_path / "in.jsonl", bodies)
            batch = server.await_batch(batch, lambda now: now.status == "completed")
            workers |= {
                row["response"]["body"]["prefill_pool"]["worker"] for row in server.rows_of(batch.output_file_id)
            }
            assert batch.request_counts.completed == len(bodies)
            if len(workers) > 1:
                break
        assert len(workers) > 1 and nodes() == 2
        assert "died" not in server.log.read_text()
        wait_for(lambda: nodes() == 0)

        server.http.post("/scale", json={"workers": 1})
        other = Server(tiny_model, tmp_path / "other", pool="other", **settings | {"min_workers": 1}).start()
        wait_for(lambda: nodes() == 2)
        other.stop()
        wait_for(lambda: nodes() == 1)
        server.process.kill()
        wait_for(lambda: nodes() == 0)
