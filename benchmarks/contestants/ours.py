"""prefill-pool as a contestant. Its arguments are the model, and its settings as JSON."""

import contextlib
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.contestants.protocol import Answer, Answerer, Request, serve
from prefill_pool.api import Pool
from tests.support.samples import image, messages


def load(stack: contextlib.ExitStack, model: str, settings: dict[str, object]) -> Answerer:
    pool = stack.enter_context(Pool(model=model, **settings))
    callers = stack.enter_context(ThreadPoolExecutor(64))

    def answer_one(request: Request, tokens: int) -> Answer:
        body = {"messages": messages(image(request.photo), request.question), "temperature": 0}
        response = pool.answer(body | {"max_tokens": tokens, "ignore_eos": True})
        usage = response["usage"]
        return Answer(response["choices"][0]["message"]["content"], usage["prompt_tokens"], usage["completion_tokens"])

    def answer(requests: Sequence[Request], tokens: int) -> list[Answer]:
        return list(callers.map(answer_one, requests, [tokens] * len(requests)))

    return answer


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        serve(lambda: load(stack, sys.argv[1], json.loads(sys.argv[2])))
