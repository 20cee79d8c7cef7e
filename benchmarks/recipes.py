"""Runs the recipes for trying a question, for pairs of pictures and for a long video, on labelled photos."""

import argparse
import csv
import json
import os
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from benchmarks.harness import usage_of
from benchmarks.labelled import group, label, shuffled
from tests.support.processes import COMMAND

WORDINGS = ["Is there an animal in this picture?", "Is this an animal?", "Does the photo show a living creature?"]
VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
RATE, SCENE_S, EVENT_S = 10, 45, range(2347, 2357)
PAIR_QUESTIONS = """
[[question]]
name = "faded"
text = "Is the second picture in black and white?"
choices = ["Yes", "No"]
truth = "grey"
[[question]]
name = "lost"
text = "What colours does the first picture have?"
when = { faded = "Yes" }
max_tokens = 24
"""


def ask(*arguments):
    """Prints the command, what it says, and what it took. Returns its stats."""
    flags = ["--precision", "int8", "--in-process", "--cache-dir", "cache", "--stats", "stats.json"]
    print("\n$ prefill-pool ask", *arguments, flush=True)
    usage = usage_of([COMMAND, "ask", *arguments, *flags])
    stats = json.loads(Path("stats.json").read_text())
    tokens = stats["prompt_tokens"]
    spent = f"{usage.seconds:.0f} s, {usage.peak_mb:.0f} MB"
    print(f"{spent}, {tokens['computed']} of {tokens['total']} tokens prefilled", flush=True)
    return stats


def write_csv(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def wordings(photos):
    """And then the first of them with no examples and with two, both from cached tiles."""
    animal, other = (next(it for it in photos if (group(it) == "Animal") == wanted) for wanted in (True, False))
    rest = [it for it in photos if it not in (animal, other)]
    write_csv("labels.csv", [("photo", "animal"), *((it, "Yes" if group(it) == "Animal" else "No") for it in rest)])
    trial = ["labels.csv", "--truth", "animal", "--sample", 200, "--detail", "low"]
    ask(trial[0], *WORDINGS, *trial[1:], "--choices", "Yes,No", "-o", "wordings.csv")
    question = f'[[question]]\ntext = "{WORDINGS[0]}"\nchoices = ["Yes", "No"]\n'
    shown = (
        f'[[question.example]]\nmedia = "{it}"\nanswer = "{said}"\n' for it, said in [(animal, "Yes"), (other, "No")]
    )
    for name, text in {"plain": question, "examples": question + "".join(shown)}.items():
        Path(f"{name}.toml").write_text(text)
        ask(*trial, "--questions", f"{name}.toml", "-o", f"{name}.csv")


def pairs(photos):
    """Each photo before and after an edit: it is mirrored, and every other one loses its colours."""
    rows = [("before", "after", "grey")]
    for place, photo in enumerate(photos[-20:]):
        ImageOps.mirror(Image.open(photo).convert("L" if place % 2 else "RGB")).save(f"after-{place}.png")
        rows.append((photo, f"after-{place}.png", bool(place % 2)))
    write_csv("pairs.csv", rows)
    Path("pairs.toml").write_text(PAIR_QUESTIONS)
    columns = ["--media-column", "before", "--media-column", "after"]
    ask("pairs.csv", *columns, "--questions", "pairs.toml", "--detail", "low", "--wide", "-o", "compared.csv")


def video(photos):
    """Still scenes without animals, and a dog for ten seconds. Raw sound makes the hour a file of 1.4 GB."""
    scenes, dog = [it for it in photos if group(it) != "Animal"], next(it for it in photos if label(it) == "dog")
    for name, seconds in {"part": range(2160, 2520), "hour": range(3600)}.items():
        if not Path(f"{name}.mov").exists():
            write_video(f"{name}.mov", [dog if it in EVENT_S else scenes[it // SCENE_S] for it in seconds])
        flags = ["--choices", "Yes,No", "--every", 10, "--wide", "--model", VIDEO_MODEL, "-o", f"{name}.csv"]
        ask(f"{name}.mov", "Is there a dog?", *flags)
        with Path(f"{name}.csv").open(encoding="utf-8-sig") as file:
            print([(it["file"], it["q1_probability"]) for it in csv.DictReader(file) if it["q1"] == "Yes"])


def write_video(name, photos):
    """Each photo lasts a second."""
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "ultrafast", "crf": "20"}, width=640, height=480)
        sound = container.add_stream("pcm_s16le", 96_000, layout="stereo")
        for second, photo in enumerate(photos):
            frame = av.VideoFrame.from_image(ImageOps.fit(Image.open(photo).convert("RGB"), (640, 480)))
            frame = frame.reformat(format="yuv420p")
            for frame.pts in range(second * RATE, (second + 1) * RATE):
                container.mux(stream.encode(frame))
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 192_000), np.int16), layout="stereo")
            silence.sample_rate, silence.pts = 96_000, second * 96_000
            container.mux(sound.encode(silence))
        container.mux(stream.encode(None))


def main():
    jobs = {job.__name__: job for job in (wordings, pairs, video)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("folder", type=Path, help="for the inputs, the outputs and the cache")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    args = parser.parse_args()
    photos = shuffled(args.photos.absolute())
    args.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(args.folder)
    for name in args.jobs:
        jobs[name](photos)


if __name__ == "__main__":
    main()
