"""The connector as a distribution of its own."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

PROJECT = Path(__file__).parents[2] / "vllm_connector"


def test_the_shared_source_is_linked_and_not_copied():
    files = list((PROJECT / "prefill_pool_vllm" / "pool").glob("*/*.py"))
    assert files and all(file.resolve() == PROJECT.parent.resolve() / file.parent.name / file.name for file in files)


def test_the_wheel_works_without_the_pool_and_its_libraries(tmp_path):
    source = shutil.copytree(PROJECT, tmp_path / "source", ignore=shutil.ignore_patterns("build", "dist", "*.egg-info"))
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        files = [name for name in archive.namelist() if ".dist-info/" not in name]
        archive.extractall(tmp_path / "installed")
    assert {name.split("/")[0] for name in files} == {"prefill_pool_vllm"}
    modules = [name.removesuffix(".py").replace("/", ".") for name in files if not name.endswith("/connector.py")]
    absent = ["prefill_pool", "ray", "openvino", "tokenizers", "torch", "vllm", "fakeredis", "diskcache", "pi_heif"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "installed", check=True)
