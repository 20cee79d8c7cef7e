import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support.processes import COMMAND, alive, cli, wait_for
from tests.support.samples import assert_same, chat, image, read_bodies, write_batch
from tests.support.server import Server

STOPPED = "Stopped. Answers so far are saved: run the same command to go on."


@pytest.fixture
def arguments(tmp_path, tiny_model):
    def write(bodies, name="batch"):
        batch = write_batch(tmp_path / f"{name}.jsonl", bodies)
        files = [batch, "-o", tmp_path / f"{name}.out", "--stats", tmp_path / "stats.json"]
        return ["run", *map(str, files), "--model", str(tiny_model), "--precision", "f32"]

    return write


@pytest.fixture
def temporary(monkeypatch):
    """The commands' folder for temporary files. Its name is short, since Ray's sockets lie in it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.delenv("RAY_TMPDIR", raising=False)
        yield Path(folder)


@pytest.fixture
def long_run(arguments, temporary, tmp_path):
    """Starts a run on a private Ray. Whatever then ends it, no process and no temporary file may stay."""

    @contextlib.contextmanager
    def start(until=lambda _: (tmp_path / "batch.out").exists() and (tmp_path / "batch.out").stat().st_size):
        bodies = [chat(f"{line}", max_tokens=900 if line % 20 else 1) for line in range(3000)]
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
        options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "preexec_fn": heed_ctrl_c}
        with psutil.Popen([COMMAND, *arguments(bodies), "--workers", "1"], **options) as run:
            try:
                wait_for(lambda: run.poll() is not None or until(run))
                assert run.poll() is None, run.stderr.read()
                children = run.children(recursive=True)
                assert any(temporary.iterdir())
                yield run
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    run.kill()
        wait_for(lambda: not alive(children) and not any(temporary.iterdir()), timeout_s=30)

    return start


def daemon(run, name):
    with contextlib.suppress(psutil.Error):
        return next((child for child in run.children() if child.name() == name), None)


def ending(run):
    lines = run.communicate(timeout=45)[1].splitlines()
    return run.returncode, [
        line for line in lines if not line.startswith("No redis-server") and "answers/s" not in line
    ]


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


@pytest.mark.thorough
@pytest.mark.ray
def test_without_a_redis_server_or_a_home_to_write_to_fresh_workers_still_share(tiny_model, tmp_path):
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
    (deep := tmp_path / "too long for the path of a socket").mkdir()
    environment = os.environ | {"PATH": str(tmp_path), "HOME": "/proc/absent", "TMPDIR": str(deep)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "5\n" and result.stderr.count("No redis-server") == 1, result.stderr


@pytest.mark.ray
@pytest.mark.parametrize(
    "how", [signal.SIGTERM, signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.thorough)]
)
def test_a_stopped_run_prints_no_stack_and_leaves_nothing_behind(long_run, how):
    with long_run() as run:
        (os.killpg if how == signal.SIGINT else os.kill)(run.pid, how)  # a terminal signals the whole group
        assert ending(run) == ((-how, []) if how == signal.SIGKILL else (130, [STOPPED]))


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_while_ray_starts_is_as_clean(long_run, send):
    with long_run(until=lambda run: daemon(run, "raylet")) as run:
        send(run.pid, signal.SIGTERM)
        assert ending(run) == (130, [STOPPED])


@pytest.mark.thorough
@pytest.mark.ray
@pytest.mark.parametrize("name", ["gcs_server", "raylet"])
def test_a_run_that_loses_its_ray_exits_with_2_and_one_line(long_run, name):
    with long_run() as run:
        daemon(run, name).kill()
        status, lines = ending(run)
        assert (status, len(lines)) == (2, 1) and "Ray is lost" in lines[0], lines


@pytest.mark.ray
@pytest.mark.thorough
def test_a_servers_ray_can_be_found_and_its_loss_during_a_batch_ends_the_server(tiny_model, temporary, tmp_path):
    with Server(tiny_model, tmp_path / "state", workers=1) as server:
        # Both find the private Ray unaided, though its session lies in a folder of ours.
        batch = write_batch(tmp_path / "joined.jsonl", [chat("Hi", max_tokens=1)])
        joined = [COMMAND, "run", batch, "-o", tmp_path / "joined.out", "--pool", "default"]
        on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # or Ray looks for this machine's outer address
        subprocess.run(joined, env=on_loopback | os.environ, check=True, timeout=40)
        submit = [Path(COMMAND).with_name("ray"), "job", "submit", "--", *joined]
        subprocess.run(submit, env=os.environ | on_loopback, check=True, timeout=60)
        bodies = [chat(f"{line}", max_tokens=900 if line % 20 else 1) for line in range(500)]
        server.await_batch(server.create_batch(tmp_path / "in.jsonl", bodies), lambda now: now.request_counts.completed)
        process, said = psutil.Process(server.process.pid), server.log.read_text()
        children = process.children(recursive=True)
        daemon(process, "gcs_server").kill()
        status, lines = server.process.wait(45), server.log.read_text().removeprefix(said).splitlines()
    assert status == 2 and len(lines) <= 2 and "Ray is lost" in lines[-1], lines  # The batch may be put off first.
    wait_for(lambda: not alive(children) and not any(temporary.iterdir()), timeout_s=30)


@pytest.mark.ray
@pytest.mark.thorough
def test_a_ray_that_starts_too_slowly_costs_one_line(arguments, temporary):
    result = cli(*arguments([chat("Hi")]), env=os.environ | {"RAY_gcs_server_port_wait_time_s": "0"})
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "start Ray" in result.stderr, result.stderr
    assert not any(temporary.iterdir())


@pytest.mark.parametrize("redirection", ["2>&1 | true", "<&- >&- 2>&-", "2>/dev/full"])
def test_the_status_is_the_same_though_nobody_reads_stderr(redirection):
    script = """
from prefill_pool.cli.main import app, console

@app.command()
def chatter():
    with open("/dev/null") as file:
        assert file.fileno() > 2
        for _ in range(3):
            console.print("x" * 30000)  # more than a pipe holds
app()
"""
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash", sys.executable, "-c", script]
    assert [subprocess.run([*shell, command]).returncode for command in ("chatter", "absent")] == [0, 2]


@pytest.mark.parametrize(
    "body, status, line",
    [
        ("{}['key']", 2, "error: unexpected KeyError('key')"),
        ("raise EOFError", 2, "error: unexpected EOFError"),
        ("sys.exit(1)", 2, "error: unexpected SystemExit"),
        ("try: term()\n    finally: raise ImportError", 130, STOPPED),
        ("try: term()\n    finally: term()", 130, STOPPED),
        ("weakref.finalize(set(), term); time.sleep(30)", 130, STOPPED),
        ("atexit.register(term); console.print('done')", 0, "done"),
    ],
)
def test_no_fault_and_no_moment_of_sigterm_gives_a_stack_or_status_1(body, status, line):
    script = f"""
import atexit, signal, sys, time, weakref
from prefill_pool.cli.main import app, console
term = lambda: signal.raise_signal(signal.SIGTERM)

@app.command()
def fault():
    {body}
app()
"""
    result = subprocess.run([sys.executable, "-c", script, "fault"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (status, 1) and line in result.stderr, result.stderr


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
def test_a_run_contacts_nothing_but_loopback_and_keeps_rays_logs_if_verbose(arguments, temporary, tmp_path):
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", tmp_path / "trace"]
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    noisy = {name: value for name, value in os.environ.items() if not re.match("CI$|RAY_|OPENVINO_", name)}
    command = [COMMAND, *arguments([chat(image(1))]), "--verbose"]  # with Ray's dashboard, which would call out
    subprocess.run([*isolated, *trace, *command], env=noisy | {"HOME": tmp_path}, check=True)
    targets = re.findall(r'port=htons\((\d+)\).*?"([\d.:a-f]+)"', (tmp_path / "trace").read_text())
    assert targets and {host for _, host in targets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "53" not in {port for port, _ in targets}
    assert any(temporary.glob("ray-*/session_latest/logs/raylet.out"))
