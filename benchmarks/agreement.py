"""Records answers about labelled photos. From those: what `--agree` gains, and what a precision changes."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table
from benchmarks.labelled import GROUPS, group, shuffled
from prefill_pool.api import Pool
from prefill_pool.data.questions import Question
from prefill_pool.jobs.agreement.audit import margin_of
from prefill_pool.jobs.agreement.cascade import Replies
from tests.support.cascades import replay, some
from tests.support.samples import REAL_MODEL

QUESTIONS = [
    Question(name="person", text="Is there a person?", choices=("Yes", "No")),
    Question(name="animal", text="Is there an animal in this picture?", choices=("Yes", "No")),
    Question(name="group", text=f"What is this? Answer with one of: {', '.join(GROUPS)}.", choices=GROUPS),
]
TRUTHS = {"animal": lambda kind: "Yes" if kind == "Animal" else "No", "group": lambda kind: kind}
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
            responses = list(threads.map(pool.answer, [question.body(str(photo), "image", "auto") for photo in photos]))
        seconds = (time.perf_counter() - began_s) / len(photos)
        for row, response in zip(rows, responses, strict=True):
            row["tiles"] = response["prefill_pool"]["items"][0]["tiles"]
            row["scores"][question.name] = {
                it["choice"]: it["prob"] for it in response["choices"][0]["choice_logprobs"]
            }
            row["seconds"][question.name] = seconds
    return rows


def read_alike(*recordings):
    """The photos that all of them hold."""
    tables = [{row["file"]: row for row in read(recording)} for recording in recordings]
    if not (files := [file for file in tables[0] if all(file in table for table in tables)]):
        raise SystemExit("these recordings have no photo in common")
    print(f"{len(files)} photos:", *(table[files[0]]["setup"] for table in tables), "", sep="\n")
    return [[table[file] for file in files] for table in tables]


def replies_of(rows, names):
    scores = [[list(row["scores"][name].values()) for name in names] for row in rows]
    choices, margins = ([[measure(each) for each in row] for row in scores] for measure in (np.argmax, margin_of))
    tiles = np.array([row["tiles"] for row in rows])
    return Replies(np.array(choices), np.array(margins), tiles, tiles)


def report_gains(args):
    recordings, names = read_alike(args.low, args.medium, args.full), [question.name for question in QUESTIONS]
    tile_s = args.seconds or [np.median([it["seconds"][names[0]] / it["tiles"] for it in rows]) for rows in recordings]
    print("Seconds a tile at each detail:", *(f"{seconds:.3f}" for seconds in tile_s), "\n")
    table = []
    for asked in [*([name] for name in names), names]:
        replies = [replies_of(rows, asked) for rows in recordings]
        alone = [f"{np.mean(cheap.choices == replies[-1].choices):.1%}" for cheap in replies[:-1]]
        for photos in (len(recordings[0]), args.projected):
            runs = np.array([measure(replies, photos, tile_s, args.agree, seed) for seed in range(args.seeds)])
            gain, in_tiles, agreement, medium, full = np.median(runs, 0)
            gains = [
                f"{gain:.2f}x",
                "{:.2f} to {:.2f}".format(*np.quantile(runs[:, 0], [0.1, 0.9])),
                f"{in_tiles:.2f}x",
            ]
            agreements = [f"{share:.1%}" for share in (agreement, runs[:, 2].min(), np.mean(runs[:, 2] < args.agree))]
            table.append([", ".join(asked), *alone, photos, *gains, f"{medium:.0%}", f"{full:.0%}", *agreements])
    header = ["questions", "low agrees", "medium agrees", "photos", "gain", "in 80% of seeds", "gain in tiles"]
    print_table([*header, "seen at medium", "at full", "agreement", "lowest", "seeds that miss"], table)


def measure(replies, photos, tile_s, agree, seed):
    if photos != (recorded := len(replies[0].tiles)):
        drawn = np.random.default_rng(seed).integers(recorded, size=photos)
        replies = [some(each, drawn) for each in replies]
    run, tiles = replay(replies, seed, agree), np.array([each.tiles for each in replies])
    taken, at_full = (run.looked * tiles).sum(1), tiles[-1].sum()
    return at_full * tile_s[-1] / (taken @ tile_s), at_full / taken.sum(), run.agreement.min(), *run.looked.mean(1)[1:]


def compare(args):
    recordings, table, equal = read_alike(args.first, args.second), [], []
    kinds = [group(Path(row["file"])) for row in recordings[0]]
    for question in QUESTIONS:
        first, second = (replies_of(rows, [question.name]).choices[:, 0] for rows in recordings)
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
    step.set_defaults(run=record)
    step = steps.add_parser("replay", help="run --agree over a recording at each detail")
    for detail in DETAILS:
        step.add_argument(detail, type=Path)
    step.add_argument("--agree", type=float, default=0.95)
    step.add_argument("--seeds", type=int, default=200)
    step.add_argument("--projected", type=int, default=10_000, metavar="PHOTOS")
    step.add_argument("--seconds", type=float, nargs=3, help="of a tile at each detail, in place of those recorded")
    step.set_defaults(run=report_gains)
    step = steps.add_parser("compare", help="equal choices in two recordings, and the accuracy of each")
    step.add_argument("first", type=Path)
    step.add_argument("second", type=Path)
    step.set_defaults(run=compare)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
