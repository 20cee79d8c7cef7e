"""Three ways to a record for each photo, by accuracy and time; and what a grammar adds to a decode step."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import machine, print_table
from benchmarks.labelled import label
from prefill_pool.api import Pool
from prefill_pool.engine.devices import native_precisions
from prefill_pool.engine.grammars import Matcher
from tests.support.rig import Rig
from tests.support.samples import image, messages, read_bodies, write_batch

ANIMALS = ["dog", "horse", "bear", "bird", "butterfly", "elephant", "frog", "rabbit", "snake", "zebra"]
THINGS = ["backpack", "bicycle", "chair", "guitar", "hammer", "lamp", "laptop", "pizza", "sofa", "toaster"]
FIELDS = {
    "category": ("What is in this picture? Answer in one word.", {"enum": ANIMALS + THINGS}),
    "is_animal": ("Is there an animal in this picture?", {"type": "boolean"}),
    "caption": ("Describe this picture in one short sentence.", {"type": "string", "maxLength": 80}),
}
RECORD = {"type": "object", "properties": {name: schema for name, (_, schema) in FIELDS.items()}}
RECORD |= {"required": list(FIELDS), "additionalProperties": False}
WHOLE = "Describe this picture as JSON: its category, whether it is an animal, and a caption of one short sentence."
WAYS = {  # the questions about each photo, with what else their bodies hold
    "one object": [(WHOLE, {"guided_json": RECORD})],
    "a schema for each field": [(text, {"guided_json": schema}) for text, schema in FIELDS.values()],
    "choices, and plain text": [
        (FIELDS["category"][0], {"guided_choice": [name.capitalize() for name in ANIMALS + THINGS]}),
        (FIELDS["is_animal"][0], {"guided_choice": ["Yes", "No"]}),
        (FIELDS["caption"][0], {}),
    ],
}


def body(photo, text, fields):
    return {"messages": messages(image(photo, detail="low"), text), "max_tokens": 80, **fields}


def records(way, responses):
    texts = [response["choices"][0]["message"]["content"] for response in responses]
    if way == "one object":
        return [tuple(json.loads(text).values()) for text in texts]
    by_photo = zip(texts[::3], texts[1::3], texts[2::3], strict=True)
    return [(category.strip('"').lower(), flag in ("true", "Yes"), caption) for category, flag, caption in by_photo]


def compare(model, photos, scratch):
    """Each way gets a fresh engine, and the same cached embeddings."""

    def run(name, questions):
        batch = write_batch(scratch / "in", (body(photo, *question) for photo in photos for question in questions))
        with Pool(model=model, in_process=True, cache_dir=scratch / "cache") as pool:
            return pool.run(batch, scratch / name).progress.seconds, read_bodies(scratch / name)

    rows = [["encoding, which all share", "", "", "", f"{run('warm', [('', {'max_tokens': 0})])[0]:.0f}"]]
    for way, questions in WAYS.items():
        seconds, responses = run(way, questions)
        found = list(zip(map(label, photos), *zip(*records(way, responses), strict=True), strict=True))
        right = [
            (category == kind, flag == (kind in ANIMALS), kind in text.lower()) for kind, category, flag, text in found
        ]
        rows.append([way, *(f"{statistics.mean(column):.0%}" for column in zip(*right, strict=True)), f"{seconds:.0f}"])
    print_table(["way", "category", "flag", "caption names it", "s"], rows)


def time_masks(model, photos):
    """One answer at a time on one core. The first also compiles the grammar, and is left out."""
    rig, spent_s, steps_s = Rig(model, precision=native_precisions()["CPU"][0], kv_cache_bytes="100MB"), [0.0], []

    def timed(method):
        def call(*arguments):
            began_s = time.perf_counter()
            result = method(*arguments)
            spent_s[0] += time.perf_counter() - began_s
            return result

        return call

    for name in ("allowed", "forced", "advance"):
        setattr(Matcher, name, timed(getattr(Matcher, name)))
    for index, photo in enumerate(photos):
        [answer] = rig.start(body(photo, *WAYS["one object"][0]))
        rig.step_until(lambda: spent_s[0])
        while not answer.done():
            spent_s[0], began_s = 0.0, time.perf_counter()
            rig.step()
            steps_s += [(time.perf_counter() - began_s, spent_s[0])] * bool(index)
        spent_s[0] = 0.0
    step_s, mask_s = (statistics.mean(column) for column in zip(*steps_s, strict=True))
    print(f"{len(steps_s)} decode steps of {step_s * 1e3:.1f} ms, of which the grammar takes {mask_s * 1e3:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth photo")
    args = parser.parse_args()
    photos = [photo for photo in sorted(args.photos.glob("*.jpg")) if label(photo) in ANIMALS + THINGS][:: args.every]
    print(machine(), f"\n{len(photos)} photos\n")
    with tempfile.TemporaryDirectory() as scratch:
        compare(args.model, photos, Path(scratch))
    time_masks(args.model, photos[:6])


if __name__ == "__main__":
    main()
