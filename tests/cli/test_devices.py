import pytest

from prefill_pool.engine.devices import native_precisions, usable_cpus
from tests.support.processes import cli


@pytest.mark.parametrize(
    "flags, node",
    [([], "this machine"), pytest.param(["--address", "local"], "127.0.0.1", marks=pytest.mark.ray)],
)
def test_each_device_is_listed_with_the_precision_that_a_pool_would_use(flags, node, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # so that no row is wrapped
    native = native_precisions()["CPU"]
    rows = [" ".join(row.split()) for row in cli("devices", *flags).stdout.splitlines()]
    assert f"{node} CPU {len(usable_cpus())} {', '.join(native)} {native[0]}" in rows
