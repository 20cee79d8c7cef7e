"""Asks several questions about pictures drawn by code, then asks new ones on fresh workers."""

import json
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from prefill_pool.api import Pool

COLOURS, SHAPES = ["Red", "Green", "Blue"], ["Circle", "Square", "Triangle"]
FIRST_QUESTIONS = {"What colour is the shape?": COLOURS, "What shape is this?": SHAPES, "Describe the picture.": None}
LATER_QUESTIONS = {"Is the shape round?": ["Yes", "No"], "What colour is the background?": ["White", "Black"]}


def draw_pictures(folder: Path) -> list[Path]:
    paths = []
    for colour, shape, corners in zip(COLOURS, SHAPES, [90, 4, 3], strict=True):
        picture = Image.new("RGB", (640, 480), "white")
        ImageDraw.Draw(picture).regular_polygon((320, 240, 170), corners, fill=colour)
        paths.append(folder / f"{colour}-{shape}.png".lower())
        picture.save(paths[-1])
    return paths


def ask(pool: Pool, pictures: list[Path], questions: dict[str, list[str] | None], batch: Path) -> None:
    with batch.open("w") as file:
        for picture in pictures:
            for question, choices in questions.items():
                content = [
                    {"type": "image_url", "image_url": {"url": picture.name}},
                    {"type": "text", "text": question},
                ]
                body = {
                    "messages": [{"role": "user", "content": content}],
                    "mm_processor_kwargs": {"size": {"longest_edge": 1024}},
                    **({"structured_outputs": {"choice": choices}} if choices else {"max_tokens": 14}),
                }
                line = {"custom_id": f"{picture.name:18} {question:31}", "url": "/v1/chat/completions", "body": body}
                print(json.dumps(line), file=file)
    output = batch.with_suffix(".out.jsonl")
    stats = pool.run(batch, output).stats
    for row in map(json.loads, output.read_text().splitlines()):
        print(" ", row["custom_id"], row["response"]["body"]["choices"][0]["message"]["content"].strip())
    tiles = stats["tiles"]
    print(
        f"  {stats['requests']['completed']} answers in {stats['seconds']['serving']:.1f} s;",
        f"{tiles['encoded']} of {tiles['total']} tiles encoded, {tiles['hit_rate']:.0%} hits\n",
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Pool(model="HuggingFaceTB/SmolVLM-256M-Instruct") as pool:
        folder = Path(scratch)
        pictures = draw_pictures(folder)
        print("Nothing is cached:")
        ask(pool, pictures, FIRST_QUESTIONS, folder / "first.jsonl")
        pool.restart_workers()
        print("New questions on fresh workers, which have only Redis to go by:")
        ask(pool, pictures, LATER_QUESTIONS, folder / "later.jsonl")


if __name__ == "__main__":
    main()
