"""The shape of the source itself."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ["configs", "cache", "models", "pipeline", "asking", "workers", "api", "server", "cli"]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == 2:
            yield from [node.module.partition(".")[0]] if node.module else (alias.name for alias in node.names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "prefill_pool" not in ast.unparse(node), f"{path} must import its own project relatively"


def test_imports_go_one_way():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(PACKAGES)
    for rank, package in enumerate(PACKAGES):
        for path in (ROOT / package).glob("*.py"):
            assert set(imported_packages(path)) <= set(PACKAGES[:rank]), path


@pytest.mark.parametrize("arguments", ["--help", "--version", "ask --help", "cache export --help"])
def test_help_loads_no_slow_library(arguments):
    script = "import sys; from prefill_pool.cli.main import app; app(standalone_mode=False); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments.split()], text=True).splitlines()
    assert len(printed) > 1 and not {"ray", "openvino", "numpy", "pydantic_settings", "httpx"} & set(
        printed[-1].split()
    )
