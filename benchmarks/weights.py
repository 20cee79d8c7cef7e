"""What int4 does to a model's choices about labelled photos, and to its decoding."""

import argparse
import time
from operator import eq
from pathlib import Path
from statistics import mean, median

from benchmarks.harness import machine, print_table
from benchmarks.labelled import GROUPS, group, shuffled
from prefill_pool.api import Pool
from prefill_pool.configs.settings import Settings
from tests.support.samples import image, messages

ROUNDS, TOKENS = 7, 96
QUESTIONS = [  # each with its choices, and the right one for a photo's group if that says
    ("Is there an animal in this picture?", ["Yes", "No"], lambda kind: "Yes" if kind == "Animal" else "No"),
    ("Is this food?", ["Yes", "No"], lambda kind: "Yes" if kind == "Food" else "No"),
    ("Was this taken indoors or outdoors?", ["Indoors", "Outdoors"], None),
    ("What kind of thing is this?", GROUPS, str),
]


def choices_of(pool: Pool, photos: list[Path]) -> list[list[str]]:
    """By question and photo."""
    asked = [{"name": f"q{at}", "text": it[0], "choices": it[1]} for at, it in enumerate(QUESTIONS)]
    table = pool.table(photos, asked, wide=True)
    assert [Path(file).name for file in table["file"].to_pylist()] == [photo.name for photo in photos]
    return [table[question["name"]].to_pylist() for question in asked]


def tokens_a_second(pool: Pool, photo: Path) -> float:
    def seconds(tokens: int) -> float:
        began_s = time.perf_counter()
        pool.answer({"messages": messages(image(photo), "Tell a story."), "max_tokens": tokens, "ignore_eos": True})
        return time.perf_counter() - began_s

    seconds(1)  # From now on the prompt is cached.
    return TOKENS / (seconds(1 + TOKENS) - seconds(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of photos: see benchmarks.labelled")
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--photos", type=int, default=300)
    parser.add_argument("--cache-dir", type=Path, help="With one, the two share their embeddings.")
    args = parser.parse_args()
    photos = list(filter(group, shuffled(args.folder)))[: args.photos]
    settings = {"model": args.model, "detail": "low", "in_process": True, "cache_dir": args.cache_dir}
    with Pool(**settings) as stored, Pool(**settings, weights="int4") as int4:
        rates = [[tokens_a_second(pool, photos[0]) for pool in (stored, int4)] for _ in range(ROUNDS)]
        said = choices_of(stored, photos), choices_of(int4, photos)
    rows = []
    for (text, _, right), *both in zip(QUESTIONS, *said, strict=True):
        pairs = [both, *([one, [right(group(photo)) for photo in photos]] for one in both if right)]
        rows.append([text, *(f"{mean(map(eq, *pair)):.1%}" for pair in pairs), "", ""][:4])
    print(machine(), "\n")
    print_table([args.model, "int4 says the same", "right: stored", "int4"], rows)
    ratios = sorted(quick / slow for slow, quick in rates)
    print(
        "One answer, in tokens a second: {:.0f} stored, {:.0f} in int4.".format(*map(median, zip(*rates, strict=True)))
    )
    print(f"That is {median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}).")


if __name__ == "__main__":
    main()
