import os
import shutil
import subprocess
from functools import cache, partial

import pytest
from huggingface_hub.constants import HF_HOME
from hypothesis import settings

from prefill_pool.api import Pool
from prefill_pool.engine.devices import native_precisions
from tests.support.processes import RedisServer
from tests.support.rig import Rig
from tests.support.tiny_model import write_tiny_model
from tests.support.tiny_siglip import write_tiny_siglip

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("PREFILL_POOL_") or name == "RAY_ADDRESS"]:
    del os.environ[name]


@cache
def machine_has(need):
    if need == "kernels":
        return "int16" in native_precisions()["CPU"]
    if need == "namespaces":
        tools = all(map(shutil.which, ["ip", "unshare", "strace"]))
        return tools and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0
    return bool(shutil.which(need.replace("_", "-")))


def uses_shared_ray(item):
    return bool(item.get_closest_marker("ray") and {"shared_ray", "new_pool"} & {*item.fixturenames})


def pytest_addoption(parser):
    parser.addoption("--leave-none-out", action="store_true", help="fail where this machine lacks what a test needs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # Files that start Ray take longest, so they go first. Those that share one go last of these, since it then idles.
    on_ray = {item.path for item in items if item.get_closest_marker("ray")}
    sharing = {item.path for item in items if uses_shared_ray(item)}
    items.sort(key=lambda item: (item.path not in on_ray, item.path in sharing))
    for item in items:
        if "redis_server" in item.fixturenames:
            item.add_marker("redis_server")
        for need in (
            "redis_server",
            "valkey_server",
            "kvrocks",
            "weed",
            "prometheus",
            "namespaces",
            "chromium",
            "gcc",
            "kernels",
        ):
            if item.get_closest_marker(need) and not machine_has(need):
                if config.getoption("--leave-none-out") and not item.get_closest_marker("thorough"):
                    raise pytest.UsageError(f"{item.nodeid} needs {need}, which this machine lacks")
                item.add_marker(pytest.mark.skip(reason=f"needs {need.replace('_', '-')}"))


@pytest.fixture(scope="session", autouse=True)
def private_user_cache(tmp_path_factory):
    """No test reads or fills the user's own cache folder, but downloaded models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    return write_tiny_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def new_rig(tiny_model):
    return partial(Rig, tiny_model)


@pytest.fixture
def rig(new_rig):
    return new_rig()


@pytest.fixture(scope="session")
def alone(new_rig):
    """Answers each request by itself, in one chunk, with nothing from any cache."""
    rig = new_rig()
    return lambda *bodies: [rig.answer(body | {"cache_salt": os.urandom(8).hex()}) for body in bodies]


@pytest.fixture(scope="session")
def shared_ray():
    """Pools made in this process use this Ray, and need not start their own."""
    from prefill_pool.workers.cluster.connection import ray_connection

    with ray_connection("local"):
        yield


@pytest.fixture(params=["in-process", pytest.param("ray", marks=pytest.mark.ray)])
def new_pool(request):
    """A test that takes this runs twice: on one engine in this process, and on one Ray worker."""
    if request.param == "in-process":
        return partial(Pool, in_process=True)
    request.getfixturevalue("shared_ray")
    return partial(Pool, workers=1)


@pytest.fixture
def unsaturated_int8(monkeypatch):
    """Without VNNI the product uses no int8, but tests can: its 16-bit sums saturate unless weights keep to 7 bits."""
    if "int8-f32" not in native_precisions()["CPU"]:
        monkeypatch.setattr("prefill_pool.models.weights._LARGEST_INT8", 63)


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server
