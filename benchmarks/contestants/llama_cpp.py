"""llama.cpp's server as a contestant. Its arguments are the model's folder, and the keywords of `load` as JSON."""

import base64
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import httpx

from benchmarks.contestants.protocol import Answer, Answerer, Request, serve
from tests.support.processes import free_port

_START_S = 120


def wait_until_ready(client: httpx.Client, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_S
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.ConnectError):
            if client.get("/health").is_success:
                return
        time.sleep(0.1)
    raise SystemExit("llama-server did not start")


def load(stack: contextlib.ExitStack, program: str, flags: Sequence[str]) -> Answerer:
    port = free_port()
    server = stack.enter_context(subprocess.Popen([program, "--host", "127.0.0.1", "--port", str(port), *flags]))
    stack.callback(server.terminate)
    client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False))
    wait_until_ready(client, server)
    marker = client.get("/props").json()["media_marker"]

    def answer_one(request: Request, tokens: int) -> Answer:
        prompt = {
            "prompt_string": f"<|im_start|>User:{marker}{request.question}<end_of_utterance>\nAssistant:",
            "multimodal_data": [base64.b64encode(Path(request.photo).read_bytes()).decode()],
        }
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
        reply = client.post("/completion", json=body).raise_for_status().json()
        return Answer(reply["content"], reply["tokens_evaluated"], reply["tokens_predicted"])

    def answer(requests: Sequence[Request], tokens: int) -> list[Answer]:
        # Slots share no photo, so one slot takes all the questions about a photo in a row, and encodes it once.
        answers = {request: answer_one(request, tokens) for request in sorted(requests)}
        return [answers[request] for request in requests]

    return answer


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        serve(lambda: load(stack, **json.loads(sys.argv[2])))
