"""Records the answers to three closed questions about labelled photos."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.labelled import GROUPS, shuffled
from prefill_pool.api import Pool
from prefill_pool.asking.questions import Answer, Question
from tests.support.samples import REAL_MODEL

QUESTIONS = [
    Question(name="person", text="Is there a person?", choices=("Yes", "No")),
    Question(name="animal", text="Is there an animal in this picture?", choices=("Yes", "No")),
    Question(name="group", text=f"What is this? Answer with one of: {', '.join(GROUPS)}.", choices=GROUPS),
]
DETAILS = {"low": "low", "medium": "medium", "full": "high"}
PHOTOS_AT_ONCE = 4


def read(recording):
    """A row a photo, without one that was cut short."""
    lines = recording.read_text().splitlines(keepends=True) if recording.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def record(args):
    """Of a row's `seconds`, the first question's are those of a cold photo, and the others' of one more question."""
    setup = {"model": args.model, "precision": args.precision, "detail": args.detail}
    rows = read(args.out)
    if any(row["setup"] != setup for row in rows):
        raise SystemExit(f"{args.out} was recorded with {rows[0]['setup']}: name another file")
    photos = shuffled(args.folder)[len(rows) : args.photos]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Pool(in_process=True, **setup | {"detail": DETAILS[args.detail]}) as pool, args.out.open("a") as out:
        for first in range(0, len(photos), PHOTOS_AT_ONCE):
            for row in answer(pool, photos[first : first + PHOTOS_AT_ONCE]):
                print(json.dumps(row | {"setup": setup}), file=out, flush=True)
    print(f"{args.out} holds {len(rows) + len(photos)} photos")


def answer(pool, photos):
    rows = [{"file": photo.name, "scores": {}, "seconds": {}} for photo in photos]
    for question in QUESTIONS:
        began_s = time.perf_counter()
        with ThreadPoolExecutor(len(photos)) as threads:
            responses = list(threads.map(pool.answer, [question.body(str(photo), "image") for photo in photos]))
        seconds = (time.perf_counter() - began_s) / len(photos)
        for row, response in zip(rows, responses, strict=True):
            row["tiles"] = response["prefill_pool"]["items"][0]["tiles"]
            row["scores"][question.name] = Answer.given(row["file"], question, response).scores
            row["seconds"][question.name] = seconds
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(required=True)
    step = steps.add_parser("record", help="answer the first photos of a seeded shuffle; it resumes")
    step.add_argument("folder", type=Path)
    step.add_argument("out", type=Path)
    step.add_argument("--model", default=REAL_MODEL)
    step.add_argument("--precision", default="f32")
    step.add_argument("--detail", choices=DETAILS, default="full")
    step.add_argument("--photos", type=int, default=400)
    step.set_defaults(run=record)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
