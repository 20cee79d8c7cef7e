import subprocess
import sys

import pytest

WITHOUT_FCNTL = "import sys; sys.modules['fcntl'] = None; from prefill_pool.cli.main import app; app()"


@pytest.mark.parametrize("arguments", ["run in.jsonl -o out.jsonl", "ask . What?", "serve"])
def test_a_system_without_fcntl_is_told_what_is_supported(tmp_path, arguments):
    command = [sys.executable, "-c", WITHOUT_FCNTL, *arguments.split(), "--in-process", "--model", "."]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 2 and "WSL" in ended.stderr and "Traceback" not in ended.stderr, ended.stderr
