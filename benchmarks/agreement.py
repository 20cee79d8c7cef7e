"""Records answers about labelled photos. From those: what `--agree` gains, and what a precision changes."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import machine, print_table
from benchmarks.labelled import GROUPS, group, shuffled
from prefill_pool.api import Pool
from prefill_pool.data.questions import Question
from prefill_pool.jobs.agreement.stages import STAGES
from tests.support.cascades import World, replay, replies_of
from tests.support.jobs import pictured
from tests.support.samples import REAL_MODEL, image

QUESTIONS = [
    Question(name="person", text="Is there a person?", choices=("Yes", "No")),
    Question(name="animal", text="Is there an animal in this picture?", choices=("Yes", "No")),
    Question(name="food", text="Is there food in this picture?", choices=("Yes", "No")),
    Question(name="outdoors", text="Was this picture taken outdoors?", choices=("Yes", "No")),
    Question(name="group", text=f"What is this? Answer with one of: {', '.join(GROUPS)}.", choices=GROUPS),
]
TRUTHS = {"animal": lambda kind: "Yes" if kind == "Animal" else "No", "group": lambda kind: kind}
DETAILS = {"low": "low", "medium": "medium", "full": "high"}
PHOTOS_AT_ONCE = 4
EMBEDDING_MODEL = "google/siglip2-base-patch16-224"


def read(recording):
    """A row a photo, without one that was cut short."""
    lines = recording.read_text().splitlines(keepends=True) if recording.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def record(args):
    setup = {"model": args.model, "precision": args.precision, "detail": args.detail}
    rows = read(args.out)
    if any(row["setup"] != setup for row in rows):
        raise SystemExit(f"{args.out} was recorded with {rows[0]['setup']}: name another file")
    photos = shuffled(args.folder)[len(rows) : args.photos]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Pool(in_process=True, **setup | {"detail": DETAILS[args.detail]}) as pool, args.out.open("a") as out:
        for first in range(0, len(photos), PHOTOS_AT_ONCE):
            for row in answer(pool, photos[first : first + PHOTOS_AT_ONCE], named(args.questions)):
                print(json.dumps(row | {"setup": setup}), file=out, flush=True)
    print(f"{args.out} holds {len(rows) + len(photos)} photos")


def named(names):
    return [question for question in QUESTIONS if question.name in names]


def answer(pool, photos, questions, detail="auto"):
    rows = [{"file": photo.name, "scores": {}} for photo in photos]
    for question in questions:
        with ThreadPoolExecutor(len(photos)) as threads:
            responses = list(
                threads.map(pool.answer, [question.body(pictured(str(photo)), detail) for photo in photos])
            )
        for row, response in zip(rows, responses, strict=True):
            row["tiles"] = response["prefill_pool"]["items"][0]["tiles"]
            row.setdefault("tokens", response["usage"]["prompt_tokens"])
            row["scores"][question.name] = {
                it["choice"]: it["prob"] for it in response["choices"][0]["choice_logprobs"]
            }
    return rows


def vectors_of(pool, inputs):
    response = pool.answer({"model": EMBEDDING_MODEL, "input": list(inputs)}, "/v1/embeddings")
    return np.array([row["embedding"] for row in response["data"]], np.float32)


def time_stages(args):
    """The stages take turns at new photos. The first turn only warms them up."""
    photos, turns = iter(shuffled(args.folder)), []
    with Pool(in_process=True, model=args.model, precision=args.precision) as pool:
        for _ in range(args.rounds + 1):
            turns.append([])
            for stage, count in zip(STAGES, (64, 16, 8, 4), strict=True):
                some, began_s = [next(photos) for _ in range(count)], time.perf_counter()
                if stage == "probe":
                    tiles = len(vectors_of(pool, map(image, some)))
                else:
                    tiles = sum(row["tiles"] for row in answer(pool, some, QUESTIONS[:1], stage))
                turns[-1].append((time.perf_counter() - began_s) / tiles)
    print(machine(), "\n--seconds", *(f"{seconds:.4f}" for seconds in np.median(turns[1:], 0)))


def read_alike(*recordings):
    """The photos that all of them hold."""
    tables = [{row["file"]: row for row in read(recording)} for recording in recordings]
    if not (files := [file for file in tables[0] if all(file in table for table in tables)]):
        raise SystemExit("these recordings have no photo in common")
    print(f"{len(files)} photos:", *(table[files[0]]["setup"] for table in tables), "", sep="\n")
    return [[table[file] for file in files] for table in tables]


def replies_in(rows, questions):
    shares = [np.array([list(row["scores"][question.name].values()) for row in rows]) for question in questions]
    return replies_of(shares, [row["tiles"] for row in rows], [row["tokens"] for row in rows])


def worlds_of(args):
    """One for each question, or one for all."""
    recordings = read_alike(*args.recordings)
    setup, questions = recordings[0][0]["setup"], named(recordings[0][0]["scores"])
    with Pool(in_process=True, model=setup["model"], precision=setup["precision"]) as pool:
        table = pool.embed([args.folder / row["file"] for row in recordings[0]])
        vectors = np.array(table["embedding"].to_pylist(), np.float32)
        texts = {it.name: vectors_of(pool, [it.text, *(it.choices if len(it.choices) > 2 else ())]) for it in questions}
    for name, asked in [("all in one job", questions)] if args.together else ((it.name, [it]) for it in questions):
        replies = {DETAILS[rows[0]["setup"]["detail"]]: replies_in(rows, asked) for rows in recordings}
        yield name, World(replies, vectors, [texts[it.name] for it in asked])


def report_gains(args):
    seconds, table, each = dict(zip(STAGES, args.seconds, strict=True)), [], []
    for name, world in worlds_of(args):
        jobs = [(world, None), (world, 10_000), (world, 10**6), (replace(world, is_cached=True), 10**6)]
        runs = np.array([[measure(*job, seconds, args.agree, seed) for seed in range(args.seeds)] for job in jobs])
        each.append(runs)
        table.append(summarise(name, runs, args.agree))
    table.append(summarise("the median of all runs", np.concatenate(each, 1), args.agree))
    jobs = "as recorded", "10,000", "a million", "a million, vectors cached"
    print_table(["gain, and agreement", *jobs, "runs that miss"], table)


def measure(world, rows, seconds, agree, seed):
    """The gain over asking about each row at the reference, and the least agreement of any question."""
    run = replay(world, seed, agree, rows=rows)
    costs = {detail: replies.tiles[run.shown] * seconds[detail] for detail, replies in world.replies.items()}
    taken = sum(run.looked[detail] @ cost for detail, cost in costs.items())
    taken += 0 if world.is_cached else run.looked["probe"].sum() * seconds["probe"]
    return [*costs.values()][-1].sum() / taken, run.agreement.min()


def summarise(name, runs, agree):
    """`runs` is [jobs, seeds, 2]."""
    cells = [f"{gain:.1f}x, {agreement:.1%}" for gain, agreement in np.median(runs, 1)]
    return [name, *cells, f"{np.sum(runs[..., 1] < agree)} of {runs[..., 1].size}"]


def compare(args):
    recordings, table, equal = read_alike(args.first, args.second), [], []
    kinds = [group(Path(row["file"])) for row in recordings[0]]
    for question in named(recordings[0][0]["scores"].keys() & recordings[1][0]["scores"].keys()):
        first, second = (replies_in(rows, [question]).choices[:, 0] for rows in recordings)
        equal += list(first == second)
        row = [question.name, f"{np.mean(first == second):.1%}", "", "", ""]
        if truth := TRUTHS.get(question.name):
            known = np.array([kind is not None for kind in kinds])
            right = [question.choices.index(truth(kind)) for kind in kinds if kind]
            row[2:] = len(right), *(f"{np.mean(choices[known] == right):.1%}" for choices in (first, second))
        table.append(row)
    table.append(["all", f"{np.mean(equal):.1%}", "", "", ""])
    print_table(
        ["question", "same choice", "photos with a truth", f"{args.first.stem} right", f"{args.second.stem} right"],
        table,
    )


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
    step.add_argument("--questions", nargs="+", default=[question.name for question in QUESTIONS])
    step.set_defaults(run=record)
    step = steps.add_parser("time", help="the seconds of a vector, and of a tile at each detail")
    step.add_argument("folder", type=Path)
    step.add_argument("--model", default=REAL_MODEL)
    step.add_argument("--precision", default="f32")
    step.add_argument("--rounds", type=int, default=3)
    step.set_defaults(run=time_stages)
    step = steps.add_parser("replay", help="run --agree over recordings, from low detail up to the reference")
    step.add_argument("folder", type=Path)
    step.add_argument("recordings", type=Path, nargs="+")
    step.add_argument("--agree", type=float, default=0.95)
    step.add_argument("--seeds", type=int, default=5)
    step.add_argument("--together", action="store_true", help="ask all questions in one job")
    step.add_argument("--seconds", type=float, nargs=4, required=True, help="as `time` gives them")
    step.set_defaults(run=report_gains)
    step = steps.add_parser("compare", help="equal choices in two recordings, and the accuracy of each")
    step.add_argument("first", type=Path)
    step.add_argument("second", type=Path)
    step.set_defaults(run=compare)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
