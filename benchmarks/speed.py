"""Races prefill-pool against vLLM, optimum-intel and llama.cpp, in turns on the same cores."""

import argparse
import contextlib
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.contestants.protocol import Request
from benchmarks.harness import ROOT, Rival, machine, write_photo
from benchmarks.lineup import COLD, EIGHT, ISA_LIMITS, ONE_ANSWER, SIXTEEN_ANSWERS, WORKLOADS, Contestant, lineup
from benchmarks.report import report
from prefill_pool.kernels.library import cpu_flags
from tests.support.random_qwen3_5 import QWEN3_5_08B, write_qwen3_5
from tests.support.samples import REAL_MODEL

# One token of such an answer says something about the photo, so that contestants' answers can be compared.
QUESTIONS = [
    f"What is the {topic}? Answer in one word."
    for topic in ("main subject", "main colour", "shape", "mood", "season", "place", "texture", "time of day")
]
ANSWERS_AT_ONCE = {ONE_ANSWER: 1, SIXTEEN_ANSWERS: 16}
CALIBRATION_PHOTOS = 4
TELLING_FLAGS = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16")

Turn = dict[str, Any]


def photos_in(folder: Path) -> Iterator[Path]:
    photos = sorted(path for path in folder.resolve().rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    random.Random(0).shuffle(photos)
    yield from photos
    raise SystemExit(f"{folder} has only {len(photos)} JPEG and PNG files: name a fuller folder, or lower --rounds")


def write_qwen(folder: Path) -> Path:
    """The peers are to shrink a large photo as we do."""
    config = json.loads((path := write_qwen3_5(folder, QWEN3_5_08B) / "preprocessor_config.json").read_text())
    config["size"]["longest_edge"] = 1280 * 32 * 32
    path.write_text(json.dumps(config))
    return folder


def plan(workload: str, photos: Iterator[Path], known: Path, args: argparse.Namespace) -> list[list[Request]]:
    """The requests of each round. Only `known` has been seen before."""
    if at_once := ANSWERS_AT_ONCE.get(workload):
        stories = (Request(str(known), f"Tell story {number} about this picture.") for number in count())
        return [list(islice(stories, at_once)) for _ in range(args.rounds)]
    questions = QUESTIONS if workload == EIGHT else QUESTIONS[:1]
    rounds = []
    for _ in range(args.rounds):
        requests = [Request(str(photo), text) for photo in islice(photos, args.photos_a_round) for text in questions]
        rounds.append(random.Random(0).sample(requests, len(requests)))
    return rounds


def take_turn(rival: Rival, workload: str, requests: Sequence[Request], tokens: int) -> Turn:
    """`units` is what the seconds bought: requests, or tokens where the workload is decoding."""
    time.sleep(0.1)  # The threads of the contestant before spin for some milliseconds after their last work.
    if workload not in ANSWERS_AT_ONCE:
        return rival.ask(requests=requests, tokens=1) | {"units": len(requests)}
    # With the prompts cached, the same requests for one token cost all that is not decoding.
    rival.ask(requests=requests, tokens=1)
    overhead_s = rival.ask(requests=requests, tokens=1)["seconds"]
    reply = rival.ask(requests=requests, tokens=1 + tokens)
    return reply | {"seconds": reply["seconds"] - overhead_s, "units": tokens * len(requests)}


def warm_up(rival: Rival, workloads: Sequence[str], photo: Path) -> None:
    rival.ask(requests=[Request(str(photo), QUESTIONS[0])], tokens=1)
    if set(workloads) != {COLD}:
        for at_once in ANSWERS_AT_ONCE.values():
            rival.ask(requests=[Request(str(photo), f"Warm up {number}.") for number in range(at_once)], tokens=3)


def entries(contestants: dict[str, Contestant], args: argparse.Namespace) -> dict[str, list[str]]:
    """The workloads of each contestant that races."""
    if unknown := set(args.contestants or ()) - set(contestants):
        raise SystemExit(f"--contestants has {', '.join(sorted(unknown))}: choose among {', '.join(contestants)}")
    if args.contestants:
        return dict.fromkeys(args.contestants, args.workloads)
    chosen = {name: [w for w in args.workloads if w in entry.workloads] for name, entry in contestants.items()}
    return {name: workloads for name, workloads in chosen.items() if workloads}


def schedule(
    contestants: dict[str, Contestant], entered: dict[str, list[str]], args: argparse.Namespace
) -> list[tuple[str, int, str]]:
    """Each turn's workload, round and contestant. Every other round is reversed, so that drift favours nobody."""
    return [
        (workload, number, name)
        for workload in args.workloads
        for number in range(args.rounds)
        for name in (reversed(entered) if number % 2 else entered)
        if workload in entered[name] and (number < args.slow_rounds or not contestants[name].slow)
    ]


def instruction_set(isa: str | None) -> str:
    if isa:
        return f"held to {ISA_LIMITS[isa]['ONEDNN_MAX_CPU_ISA']}"
    return ", ".join(flag for flag in TELLING_FLAGS if flag in cpu_flags())


def race(args: argparse.Namespace, model: Path, photos: Iterator[Path], stack: contextlib.ExitStack) -> dict[str, Any]:
    known = next(photos)
    contestants = lineup(list(islice(photos, CALIBRATION_PHOTOS)), args.isa, args.qwen)
    entered = entries(contestants, args)
    plans = {workload: plan(workload, photos, known, args) for workload in args.workloads}
    results = {"machine": machine(), "isa": instruction_set(args.isa), "photos": "real" if args.photos else "drawn"}
    results |= {"contestants": {}, "turns": []}

    rivals: dict[str, Rival] = {}
    for workload, number, name in (turns := schedule(contestants, entered, args)):
        # A contestant lives from its first workload to its last turn, since even a waiting one takes memory.
        for newcomer in [n for n in entered if workload in entered[n] and n not in rivals]:
            rivals[newcomer] = rival = stack.enter_context(contestants[newcomer].start(model))
            warm_up(rival, entered[newcomer], known)
            results["contestants"][newcomer] = asdict(contestants[newcomer]) | {"startup_s": rival.startup_s}
            print(f"{newcomer} started in {rival.startup_s:.0f} s", flush=True)
        turn = take_turn(rivals[name], workload, plans[workload][number], args.tokens)
        results["turns"].append({"workload": workload, "round": number, "contestant": name, **turn})
        args.json.write_text(json.dumps(results))
        print(f"{workload}, round {number + 1}: {name} took {turn['seconds']:.2f} s", flush=True)
        if all(later != name for *_, later in turns[len(results["turns"]) :]):
            rivals[name].close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, metavar="FOLDER", help="real photos; without it, they are drawn")
    parser.add_argument("--qwen", action="store_true", help="random weights in the shape of Qwen3.5-0.8B")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--contestants", nargs="+", metavar="NAME", help="these enter every chosen workload")
    parser.add_argument("--isa", choices=ISA_LIMITS, help="stand in for a CPU without bf16; the peers' floats are f32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--slow-rounds", type=int, default=2, help="for our f32 and bf16, and for llama.cpp")
    parser.add_argument("--photos-a-round", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=48, help="timed in each answer of the decoding workloads")
    parser.add_argument("--json", type=Path, default=ROOT / "build" / "speed.json", help="written after each turn")
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    args = parser.parse_args()
    os.environ.update(ISA_LIMITS.get(args.isa, {}))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        photos = photos_in(args.photos) if args.photos else (write_photo(folder, seed) for seed in count())
        if args.qwen:
            model = write_qwen(folder / "model")
        else:
            model = Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
        results = race(args, model, photos, stack)
    report(results, args.chart)


if __name__ == "__main__":
    main()
