"""Times the decoding of a PDF's pages on one core: without drafts, with its text layer, and with one that lies.

The pages' prompts are cached first, so nothing is encoded or prefilled. It fails unless all DocTags are equal.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.convert import page_numbers
from benchmarks.harness import machine, print_table
from prefill_pool.data.doctags.page import PageQuestion
from tests.parity.cases import DOCUMENT_MODEL
from tests.support.rig import Rig
from tests.support.samples import image, messages, words

PLAIN = "no drafts"


def variants(rig: Rig, body: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The lie has the page's own words in another order, so it keeps offering drafts. A scan's layer is blank."""
    layer = rig.prepare(body).tasks[0].prompt.prediction or " "
    lie = " ".join(random.Random(0).sample(layer.split(), len(layer.split()))) or " "
    contents = {PLAIN: "", "the text layer": layer, "a text layer that lies": lie, "no text layer": " "}
    return {name: body | {"prediction": {"type": "content", "content": text}} for name, text in contents.items()}


def decode(rig: Rig, bodies: list[dict[str, Any]], at_once: int) -> tuple[float, list[dict[str, Any]]]:
    prepared, responses = [*map(rig.prepare, bodies)], []
    started = time.perf_counter()
    for first in range(0, len(prepared), at_once):
        futures = [*map(rig.pipeline.submit, prepared[first : first + at_once])]
        while not all(future.done() for future in futures):
            rig.step()
        responses += [future.result() for future in futures]
    return time.perf_counter() - started, responses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdf", type=Path)
    parser.add_argument("--pages", type=page_numbers, required=True, help="such as 8,10-12")
    parser.add_argument("--at-once", type=int, default=1, help="pages that share their steps")
    parser.add_argument("--precision", default="int16")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    rig = Rig(DOCUMENT_MODEL, precision=arguments.precision, kv_cache_bytes=2 << 30, redis_kv_bytes=0)
    question, pages = PageQuestion.model_fields["text"].default, []
    for number in arguments.pages:
        body = {"messages": messages(image(f"{arguments.pdf.resolve()}#page={number}"), question)}
        rig.answer(body | {"max_tokens": 1})
        pages.append(variants(rig, body | {"max_tokens": arguments.max_tokens}))
    seconds, answers = defaultdict(list), {}
    for name in [*pages[0]] * arguments.rounds:
        taken_s, answers[name] = decode(rig, [page[name] for page in pages], arguments.at_once)
        seconds[name].append(taken_s)
        if [*map(words, answers[name])] != [*map(words, answers[PLAIN])]:
            raise SystemExit(f"the DocTags differ with {name}")

    rows, tokens = [], sum(response["usage"]["completion_tokens"] for response in answers[PLAIN])
    for name, responses in answers.items():
        details = [response["usage"]["completion_tokens_details"] for response in responses]
        accepted, rejected = (sum(d[f"{kind}_prediction_tokens"] for d in details) for kind in ("accepted", "rejected"))
        median_s = statistics.median(seconds[name])
        gain = statistics.median(seconds[PLAIN]) / median_s
        rows.append([name, f"{tokens / median_s:.0f}", f"{gain:.2f}x", f"{tokens / (tokens - accepted):.2f}", rejected])
    print(f"{machine()}\n{arguments.pdf.name}, pages {arguments.pages}: {tokens} tokens, and equal DocTags\n")
    print_table(["", "tokens a second", "gain", "tokens a step", "rejected tokens"], rows)


if __name__ == "__main__":
    main()
