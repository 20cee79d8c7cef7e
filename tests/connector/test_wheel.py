"""The connector as a distribution of its own."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

PROJECT = Path(__file__).parents[2] / "vllm_connector"


def test_one_link_leads_to_the_pools_source():
    links = [path.resolve() for path in (PROJECT / "prefill_pool_vllm").rglob("*") if path.is_symlink()]
    assert links == [PROJECT.parent.resolve() / "cache" / "schema"]


def test_the_wheel_works_without_the_pool_and_its_libraries(tmp_path):
    source, built = tmp_path / "source", shutil.ignore_patterns("build", "dist", "*.egg-info", "LICENSE")
    shutil.copytree(PROJECT, source, symlinks=True, ignore=built)
    shutil.copytree(PROJECT.parent / "cache", tmp_path / "cache")
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        files = [name for name in archive.namelist() if ".dist-info/" not in name]
        archive.extractall(tmp_path / "installed")
    assert {name.split("/")[0] for name in files} == {"prefill_pool_vllm"}
    modules = [name.removesuffix(".py").replace("/", ".") for name in files if not name.endswith("/connector.py")]
    absent = ["prefill_pool", "ray", "openvino", "tokenizers", "torch", "vllm", "fakeredis", "diskcache", "pi_heif"]
    absent += ["pydantic_settings", "cachetools"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "installed", check=True)
