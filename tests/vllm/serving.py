"""Stock vLLM's server, with or without the connector."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.processes import free_port, wait_for
from tests.support.samples import image, messages

PYTHON = Path(__file__).parents[2] / "build" / "vllm" / "bin" / "python"
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FLAGS = (
    "--host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 2048 --max-num-batched-tokens 4096 "
    "--max-num-seqs 16 --kv-cache-memory-bytes 536870912 --skip-mm-profiling --enable-logging-iteration-details"
)


def connector_flags(redis_url):
    config = {
        "ec_connector": "PrefillPoolConnector",
        "ec_connector_module_path": "prefill_pool_vllm.connector",
        "ec_role": "ec_consumer",
        "ec_connector_extra_config": {"redis": redis_url},
    }
    middleware = "prefill_pool_vllm.middleware.PrefillPoolMiddleware"
    return ["--middleware", middleware, "--ec-transfer-config", json.dumps(config)]


class Vllm:
    def __init__(self, log, *flags, packages=""):
        self.log, port = log, free_port()
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=280)
        # This is the server of `vllm serve`. That command fails in the CPU build, whose distribution has another name.
        self._command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL, "--port", str(port)]
        self._command += [*_FLAGS.split(), *flags]
        self._variables = {
            "PYTHONPATH": str(packages),
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
            "VLLM_SERVER_DEV_MODE": "1",  # for the routes that empty its caches
        }

    def __enter__(self):
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self.log.parent,
                env=os.environ | self._variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            wait_for(self._is_up, timeout_s=400)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _is_up(self):
        assert self._process.poll() is None, self.log.read_text()[-6000:]
        time.sleep(0.5)
        with suppress(httpx.TransportError):
            return self.client.get("/health").is_success

    def ask(self, *parts):
        """The seconds to the first token, and for each token the log-probabilities of the likeliest."""
        parts = [image(part.read_bytes()) if isinstance(part, Path) else part for part in parts]
        body = {"messages": messages(*parts), "temperature": 0, "max_tokens": 4, "stream": True}
        body |= {"logprobs": True, "top_logprobs": 5, "return_tokens_as_token_ids": True}
        began_s, first_token_s, tokens = time.perf_counter(), None, []
        with self.client.stream("POST", "/v1/chat/completions", json=body) as response:
            assert response.is_success, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {") and (logprobs := json.loads(line[6:])["choices"][0].get("logprobs")):
                    first_token_s = first_token_s or time.perf_counter() - began_s
                    for token in logprobs["content"]:
                        tokens.append({top["token"]: top["logprob"] for top in token["top_logprobs"]})
        return first_token_s, tokens

    def forget(self):
        for cache in ("prefix", "mm", "encoder"):
            self.client.post(f"/reset_{cache}_cache").raise_for_status()

    @property
    def pictures_encoded(self):
        """By vLLM's own log of each step."""
        return sum(map(int, re.findall(r"encoder inputs: (\d+)", self.log.read_text())))
