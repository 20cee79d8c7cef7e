"""The requests whose answers must equal transformers'."""

from PIL import Image, ImageDraw

from tests.support.samples import chat, choose, drawing, image, messages


def shapes():
    picture = Image.new("RGB", (640, 420), "white")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((60, 110, 259, 309), fill="red")
    pen.rectangle((380, 60, 439, 379), fill="blue")
    return picture


def cases(tile_edge):
    whole = {"mm_processor_kwargs": {"do_image_splitting": False}}

    def edge(tiles):
        return {"mm_processor_kwargs": {"size": {"longest_edge": int(tiles * tile_edge)}}}

    talk = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        *messages(image(shapes()), "What is this?"),
        {"role": "assistant", "content": [{"type": "text", "text": "Two boxes."}]},
        *messages("And ", image(drawing(1).convert("L")), " this?\n"),
    ]
    return {
        "text": chat("Zähle: 1, 2, 3, 日本 🙂", max_tokens=6),
        "wide, default tiling": chat(image(drawing(2, (700, 150))), "Describe it.", max_tokens=6),
        "tall, an edge between tiles": chat(image(drawing(3, (211, 513))), "\nWhat colours?", **edge(1.4)),
        "too small to split": chat(image(drawing(4, (1, 1))), "What colour?", **edge(0.7)),
        "conversation": chat(messages=talk, **whole),
        "choices": choose(image(shapes()), "What colour is the square?", choices=["Red", "Dark blue", "1", "10"])
        | whole,
        "embedding": {"messages": messages(image(shapes()), "In one word:"), **whole},
    }
