"""The dashboard and the alerts, in a real Prometheus that scrapes a real server. Minutes become seconds."""

import contextlib
import itertools
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from prefill_pool.configs.polling import on_thread
from tests.support.processes import RedisServer, free_port, wait_for
from tests.support.samples import chat, image
from tests.support.server import KEY, Server

pytestmark = [pytest.mark.thorough, pytest.mark.ray, pytest.mark.redis_server, pytest.mark.prometheus]

MONITORING = Path(__file__).parents[2] / "deploy/monitoring"


@contextlib.contextmanager
def scraping(server, folder):
    """Gives a function from a query to its series."""
    (folder / "alerts.yaml").write_text(re.sub(r"(\d)m\b", r"\1s", (MONITORING / "alerts.yaml").read_text()))
    job = {"job_name": "prefill-pool", "authorization": {"credentials": KEY}}
    job["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": ["alerts.yaml"]}
    (folder / "prometheus.yml").write_text(json.dumps(config | {"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"

    def query(text):
        with contextlib.suppress(httpx.TransportError):
            if (reply := httpx.get(f"http://{address}/api/v1/query", params={"query": text})).status_code != 503:
                return reply.raise_for_status().json()["data"]["result"]
        return []

    with subprocess.Popen(
        ["prometheus", f"--web.listen-address={address}", "--log.level=error"], cwd=folder
    ) as process:
        try:
            yield query
        finally:
            process.kill()


def test_no_panel_is_empty_under_load_and_each_alert_fires_at_its_fault_alone(tiny_model, tmp_path):
    def firing():
        time.sleep(0.2)
        return {it["metric"]["alertname"] for it in query('ALERTS{alertstate="firing"}')}

    def load(body_of):
        def run(over):
            for number in itertools.takewhile(lambda _: not over.wait(0.1), itertools.count()):
                server.http.post("/v1/chat/completions", json=body_of(number))

        return on_thread(run, "load")

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [it["expr"] for panel in panels for it in panel["targets"]]
    queries = [text.replace("$instance", ".*").replace("$__rate_interval", "5s") for text in queries]
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        server = stack.enter_context(Server(tiny_model, tmp_path / "state", workers=1, redis=redis.url))
        query = stack.enter_context(scraping(server, tmp_path))
        with load(lambda number: chat(image(number), "What?")):
            wait_for(lambda: all(query(f"{text} >= 0") for text in queries))
            time.sleep(8)
            assert not firing()
        with load(lambda _: chat(image("lost.png"))):
            assert wait_for(firing) == {"PrefillPoolRequestsFail"}
        wait_for(lambda: not firing())

        (worker := psutil.Process(server.stats()["workers"][0]["pid"])).suspend()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(server.http.post, "/v1/chat/completions", json=chat("Hi"))
            try:
                assert wait_for(firing) == {"PrefillPoolStalled"}
            finally:
                worker.resume()
        wait_for(lambda: not firing())

        redis.process.kill()
        assert wait_for(firing) == {"PrefillPoolRedisDown"}
        server.stop()
        wait_for(lambda: firing() == {"PrefillPoolDown"})
