"""The requests whose answers must equal transformers'."""

from fractions import Fraction
from functools import partial

from PIL import Image, ImageDraw, ImageFont

from tests.support.clips import LOSSLESS, clip_bytes, footage, video
from tests.support.random_qwen import write_qwen2_5_vl, write_qwen3_vl
from tests.support.random_qwen3_5 import write_qwen3_5
from tests.support.samples import REAL_MODEL, REAL_VIDEO_MODEL, chat, choose, drawing, image, messages
from tests.support.tiny_model import write_tiny_model

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
DOCUMENT_MODEL = "ibm-granite/granite-docling-258M"


def shapes():
    picture = Image.new("RGB", (640, 420), "white")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((60, 110, 259, 309), fill="red")
    pen.rectangle((380, 60, 439, 379), fill="blue")
    return picture


def page():
    """A4, with a heading, a sentence and a ruled table."""
    picture = Image.new("RGB", (840, 1188), "white")
    pen = ImageDraw.Draw(picture)
    # Pillow's bitmap font has the same pixels everywhere, which a font drawn by FreeType has not.
    font = ImageFont.load_default_imagefont()

    def write(text, corner, scale):
        letters = Image.new("L", font.getbbox(text)[2:], "white")
        ImageDraw.Draw(letters).text((0, 0), text, font=font, fill="black")
        picture.paste(letters.resize((letters.width * scale, letters.height * scale), Image.Resampling.NEAREST), corner)

    write("Harvest report", (80, 90), 5)
    write("The orchard gave more pears this year.", (80, 200), 3)
    for row, cells in enumerate([("Fruit", "Crates"), ("Apples", "120"), ("Pears", "85")]):
        for column, text in enumerate(cells):
            left, top = 80 + 330 * column, 300 + 70 * row
            pen.rectangle((left, top, left + 330, top + 70), outline="black", width=2)
            write(text, (left + 20, top + 18), 3)
    return picture


def smolvlm_cases(tile_edge):
    whole = {"mm_processor_kwargs": {"do_image_splitting": False}}

    def edge(tiles):
        return {"mm_processor_kwargs": {"size": {"longest_edge": int(tiles * tile_edge)}}}

    return _common_cases(whole) | {
        "wide, default tiling": chat(image(drawing(2, (700, 150))), "Describe it.", max_tokens=6),
        "tall, an edge between tiles": chat(image(drawing(3, (211, 513))), "\nWhat colours?", **edge(1.4)),
        "too small to split": chat(image(drawing(4, (1, 1))), "What colour?", **edge(0.7)),
    }


def granite_cases():
    return {"a page at low detail": _conversion(image(page(), detail="low"), max_tokens=30)}


def granite_page_cases():
    five_wide = {"mm_processor_kwargs": {"size": {"longest_edge": 2560}}}
    return _common_cases({"mm_processor_kwargs": {"do_image_splitting": False}}) | {
        "a page at full detail, to its end": _conversion(image(page()), max_tokens=200),
        "a column that has no token": _conversion(image(page().crop((0, 80, 840, 240))), max_tokens=6) | five_wide,
    }


def _conversion(part, max_tokens):
    return chat(part, "Convert this page to docling.", max_tokens=max_tokens, skip_special_tokens=False)


def qwen_cases():
    small = {"mm_processor_kwargs": {"min_pixels": 3136, "max_pixels": 30_000}}
    clip = video(footage(2, (112, 84)), fps=1)
    return (
        _common_cases(small)
        | video_cases()
        | {
            "whole and partial windows": chat(image(drawing(2, (380, 270))), "Describe it.", max_tokens=6),
            "grown to the least size": chat(image(drawing(4, (3, 5))), "What colour?"),
            "side by side": chat(image(drawing(5, (60, 200))), image(drawing(6, (200, 60))), "Which?", **small),
            "pictures around a video": chat(image(drawing(7, (300, 230))), "Then", clip, image(8), "And?"),
        }
    )


def video_cases():
    """Each clip holds just the frames that its `fps` picks, so transformers can be given them all."""
    fast = clip_bytes(footage(6, (90, 120)), rate=4, **LOSSLESS)
    slow = clip_bytes(footage(5, (100, 70)), rate=Fraction(1, 20), **LOSSLESS)
    return {
        "video, an odd count": chat(video(footage(3, (160, 90)), fps=1), "What happens?", max_tokens=6),
        "video, several frames a second": chat("Look: ", video(fast, fps=4), "And then?"),
        "video, past a minute": choose(video(slow, fps=0.05), "Any red?", choices=["Yes", "No"]),
    }


def _common_cases(options):
    talk = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        *messages(image(shapes()), "What is this?"),
        {"role": "assistant", "content": [{"type": "text", "text": "Two boxes."}]},
        *messages("And ", image(drawing(1).convert("L")), " this?\n"),
    ]
    return {
        "text": chat("Zähle: 1, 2, 3, 日本 🙂", max_tokens=6),
        "conversation": chat(messages=talk, **options),
        "choices": choose(image(shapes()), "What colour is the square?", choices=["Red", "Dark blue", "1", "10"])
        | options,
        "embedding": {"messages": messages(image(shapes()), "In one word:"), **options},
    }


# By the name of its file of answers: a model's hub id or what writes it, and its cases.
SUITES = {
    "tiny": (write_tiny_model, partial(smolvlm_cases, 32)),
    "tiny-video": (partial(write_tiny_model, takes_video=True), video_cases),
    "tiny-qwen2.5-vl": (write_qwen2_5_vl, qwen_cases),
    "tiny-qwen3-vl": (write_qwen3_vl, qwen_cases),
    "tiny-qwen3.5": (write_qwen3_5, qwen_cases),
    "smolvlm-256m": (REAL_MODEL, partial(smolvlm_cases, 512)),
    "smolvlm-500m": (DEFAULT_MODEL, partial(smolvlm_cases, 512)),
    "smolvlm2-256m": (REAL_VIDEO_MODEL, video_cases),
    "granite-docling-258m": (DOCUMENT_MODEL, granite_cases),
    "granite-docling-258m-pages": (DOCUMENT_MODEL, granite_page_cases),
}


def suite(name, folder):
    model, cases = SUITES[name]
    return model(folder) if callable(model) else model, cases()
