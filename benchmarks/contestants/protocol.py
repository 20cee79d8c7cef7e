"""How a contestant, in an environment of its own, takes turns: a JSON line in, and a JSON line out."""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

TEMPLATE_OPTIONS = {"add_generation_prompt": True, "enable_thinking": False}


class Request(NamedTuple):
    photo: str
    question: str


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    output_tokens: int


# Answers all the requests greedily, each with exactly so many tokens.
Answerer = Callable[[Sequence[Request], int], list[Answer]]


def serve(load: Callable[[], Answerer]) -> None:
    # Libraries and their child processes write to standard output, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    answer = load()
    print("{}", file=replies, flush=True)
    for line in sys.stdin:
        turn = json.loads(line)
        started = time.perf_counter()
        answers = answer([Request(*request) for request in turn["requests"]], turn["tokens"])
        print(json.dumps({"answers": answers, "seconds": time.perf_counter() - started}), file=replies, flush=True)


def conversation(question: str) -> list[dict[str, object]]:
    """A question about one picture, as transformers' chat templates take it."""
    return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
