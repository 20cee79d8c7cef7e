import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tests.support.processes import COMMAND, alive, cli, wait_for
from tests.support.samples import assert_same, chat, image, read_bodies, write_batch


@pytest.fixture
def arguments(tmp_path, tiny_model):
    def write(bodies, name="batch"):
        batch = write_batch(tmp_path / f"{name}.jsonl", bodies)
        files = [batch, "-o", tmp_path / f"{name}.out", "--stats", tmp_path / "stats.json"]
        return ["run", *map(str, files), "--model", str(tiny_model), "--precision", "f32"]

    return write


def test_a_second_process_encodes_nothing_and_answers_as_a_cold_one(arguments, redis_server, tmp_path, alone):
    first = [chat(image(1), image(2), "What?"), chat(image(3), "What?"), chat(image("absent.png"))]
    second = [chat("New: ", image(3), image(1)), chat("Other: ", image(2))]
    for seed, (bodies, status) in enumerate([(first, 1), (second, 0)]):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        result = cli(*arguments(bodies, seed), "--redis", redis_server.url, "--in-process", env=environment)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
    tiles = json.loads((tmp_path / "stats.json").read_text())["tiles"]
    assert (tiles["encoded"], tiles["redis_hits"]) == (0, 15)
    assert_same(read_bodies(tmp_path / "1.out"), alone(*second))


@pytest.mark.ray
def test_without_a_redis_server_fresh_workers_still_share(tiny_model, tmp_path):
    for program in ("sh", "bash", "uname"):
        (tmp_path / program).symlink_to(shutil.which(program))
    script = f"""
from prefill_pool.api import Pool
with Pool(model={str(tiny_model)!r}) as pool:
    pool.answer({chat(image(1))!r})
    pool.restart_workers()
    pool.answer({chat(image(1))!r})
    print(pool.stats()["tiles"]["redis_hits"])
"""
    environment = os.environ | {"PATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "5\n" and result.stderr.count("No redis-server") == 1, result.stderr


@pytest.mark.ray
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_behind(arguments, tmp_path, how):
    command = [COMMAND, *arguments([chat(f"{line}", max_tokens=900) for line in range(3000)])]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heed_ctrl_c
    ) as run:
        wait_for(lambda: (tmp_path / "batch.out").exists() and (tmp_path / "batch.out").stat().st_size)
        children = psutil.Process(run.pid).children(recursive=True)
        (os.killpg if how == signal.SIGINT else os.kill)(run.pid, how)  # a terminal signals the whole group
        stderr = run.communicate(timeout=60)[1]
    assert len(children) > 5
    wait_for(lambda: not alive(children), timeout_s=30)
    assert "Traceback" not in stderr and run.returncode == (130 if how == signal.SIGINT else -how)


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--device", "TPU", "--in-process"], "no device TPU. Found: CPU"),
        (["--precision", "f8"], "precision"),
        (["--redis", "x"], "URL"),
        (["--in-process", "--workers", "2"], "does not go with workers"),
    ],
)
def test_what_cannot_run_exits_with_2_and_one_line(arguments, flags, cause):
    result = cli(*arguments([chat("Hi")]), *flags)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1) and cause in result.stderr, result.stderr


@pytest.mark.ray
@pytest.mark.namespaces
def test_a_run_contacts_nothing_but_loopback(arguments, tmp_path):
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", tmp_path / "trace"]
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    noisy = {name: value for name, value in os.environ.items() if not re.match("CI$|RAY_|OPENVINO_", name)}
    command = [COMMAND, *arguments([chat(image(1))]), "--verbose"]  # with Ray's dashboard, which would call out
    subprocess.run([*isolated, *trace, *command], env=noisy | {"HOME": tmp_path}, check=True)
    targets = re.findall(r'port=htons\((\d+)\).*?"([\d.:a-f]+)"', (tmp_path / "trace").read_text())
    assert targets and {host for _, host in targets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "53" not in {port for port, _ in targets}
