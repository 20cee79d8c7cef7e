"""`verify`: whether a model computes rightly with these weights on this device."""

import base64
import contextlib
import gc
import hashlib
import io
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from ..configs.settings import Settings
from ..data.doctags.page import PageQuestion
from ..models.checkpoint import Checkpoint
from ..pipeline.answering import Pipeline
from ..pipeline.backends.pool import Session
from ..pipeline.bodies import CHAT_URL
from ..pipeline.responses import Json, new_id
from ..storage.access import OPEN_ACCESS

_SHORT_CHUNK_TOKENS = 13  # It divides neither a block nor a tile.
_ONE_CHUNK_TOKENS = 4096
# The most by which the probability of one of the likeliest tokens may differ. bf16 keeps only 8 bits of a number.
_TOLERANCE, _BF16_TOLERANCE = 0.02, 0.1
_COLOURS = {"red": "#e01010", "green": "#10a020", "blue": "#1030e0", "yellow": "#f8e000"}
_TEXTS = "Harvest report", "Platform 9 is closed", "Invoice 4821", "The orchard opens on Monday"
_QUESTIONS = "What is this?", "Which colours do you see?", "Describe the picture in one sentence."
_SHA256_DIGITS = 64
_MOST_UNKNOWN = 1  # A small model slips now and then. A broken one fails at many.


class Check(NamedTuple):
    name: str
    has_passed: bool
    finding: str


def verify(settings: Settings) -> Iterator[Check]:
    """It runs in this process, under salts of its own, so it neither uses nor disturbs anything that is cached."""
    own = {"in_process": True, "detail": "low", "prefix_cache": True, "redis": None, "cache_dir": None, "pool": None}
    bodies = [_body(_drawing(_COLOURS["red"], _TEXTS[0]), text, max_tokens=1) for text in _QUESTIONS]
    bodies.append(_body(_drawing(_COLOURS["blue"]), _QUESTIONS[0], max_tokens=1))
    bodies = [body | {"logprobs": True, "top_logprobs": 10} for body in bodies]
    with _pipeline(settings.model_copy(update=own | {"chunk_tokens": _ONE_CHUNK_TOKENS})) as pipeline:
        yield from _as_published(pipeline.model.checkpoint)
        tolerance = _BF16_TOLERANCE if "bf16" in pipeline.precision else _TOLERANCE
        alone = [_answers(pipeline, [body], new_id())[0] for body in bodies]
        yield _compared("batched equals alone", _answers(pipeline, bodies, salt := new_id()), alone, tolerance)
        cached = _answers(pipeline, bodies, salt)
        check = _compared("cached equals cold", cached, alone, tolerance)
        has_hit = all(it["usage"]["prompt_tokens_details"]["cached_tokens"] for it in cached)
        yield check if has_hit else check._replace(has_passed=False, finding="a repeated prompt was not in the cache")
        known = _known_answers(pipeline)
    del pipeline  # The next one needs its memory.
    gc.collect()
    with _pipeline(settings.model_copy(update=own | {"chunk_tokens": _SHORT_CHUNK_TOKENS})) as pipeline:
        yield _compared("chunked equals whole", _answers(pipeline, bodies[:1], new_id()), alone[:1], tolerance)
    yield known


@contextlib.contextmanager
def _pipeline(settings: Settings) -> Iterator[Pipeline]:
    with contextlib.ExitStack() as stack:
        yield Session.launch(settings, stack).pipeline


def _as_published(checkpoint: Checkpoint) -> Iterator[Check]:
    """The hub's client keeps a large file under its SHA-256, and never looks at it again. Other files get no check."""
    files = [path.resolve() for path in checkpoint.weight_files()]
    blobs = [path for path in files if checkpoint.commit and len(path.name) == _SHA256_DIGITS]
    for blob in blobs:
        with blob.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != blob.name:
                yield Check("published weights", False, f"delete {blob}, which has changed since its download")
                return
    if blobs:
        yield Check("published weights", True, f"{len(blobs)} of {len(files)} files have a checksum, and fit it")


def _answers(pipeline: Pipeline, bodies: Sequence[Json], salt: str) -> list[Json]:
    """All are prepared first, so that they run side by side."""
    prepared = [pipeline.prepare(CHAT_URL, body | {"cache_salt": salt}, OPEN_ACCESS.reader) for body in bodies]
    return [response.result() for response in list(map(pipeline.submit, prepared))]


def _compared(name: str, responses: Sequence[Json], wanted: Sequence[Json], tolerance: float) -> Check:
    def likeliest(response: Json) -> dict[bytes, float]:
        rivals = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return {bytes(rival["bytes"]): math.exp(rival["logprob"]) for rival in reversed(rivals)}

    pairs = [(likeliest(one), likeliest(other)) for one, other in zip(responses, wanted, strict=True)]
    # A token that is not among one's likeliest has at most the probability of the last that is.
    difference = max(
        abs(share - other.get(token, min(share, *other.values())))
        for pair in pairs
        for one, other in (pair, pair[::-1])
        for token, share in one.items()
    )
    return Check(name, difference <= tolerance, f"probabilities differ by {difference:.1g}, of {tolerance} allowed")


def _known_answers(pipeline: Pipeline) -> Check:
    """Reading takes many tokens in a row, each of which a broken layer spoils. A model for documents only reads."""
    is_for_pages = pipeline.model.writes_doctags
    reading = PageQuestion().text if is_for_pages else "Transcribe the text."
    cases = [(text, _body(_drawing(None, text), reading, max_tokens=48)) for text in _TEXTS]
    for name, colour in {} if is_for_pages else _COLOURS.items():
        cases.append((name, _body(_drawing(colour), "What colour is the circle?", max_tokens=24)))
    responses = _answers(pipeline, [body for _, body in cases], new_id())
    said = [response["choices"][0]["message"]["content"].strip() for response in responses]
    missed = [
        (wanted, text) for (wanted, _), text in zip(cases, said, strict=True) if wanted.lower() not in text.lower()
    ]
    finding = f"{len(cases) - len(missed)} of {len(cases)} right"
    finding += "".join(f"; for {wanted!r} it said {text[:60]!r}" for wanted, text in missed[:1])
    return Check("drawn pictures", len(missed) <= _MOST_UNKNOWN, finding)


def _drawing(colour: str | None, text: str = "") -> str:
    """A circle, a line of text or both, as a data: URL."""
    pen = ImageDraw.Draw(picture := Image.new("RGB", (512, 512), "white"))
    if colour:
        pen.ellipse((126, 126, 386, 386), fill=colour)
    pen.text((30, 40), text, "black", ImageFont.load_default(34))
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _body(url: str, question: str, max_tokens: int) -> Json:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens}
