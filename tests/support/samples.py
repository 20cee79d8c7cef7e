"""Pictures drawn by code, requests about them, and ways to compare answers."""

import base64
import csv
import io
import json

import numpy as np
from PIL import Image

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REAL_VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def drawing(seed, size=(64, 48)):
    """Patches of colour, different for each seed and in each tile."""
    patches = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.NEAREST)


def file_bytes(picture, format="PNG", **options):
    file = io.BytesIO()
    if format == "HEIF":
        import pillow_heif  # the product's library only reads

        pillow_heif.from_pillow(picture).save(file, quality=95, chroma=444, **options)
    else:
        picture.save(file, format, **options)
    return file.getvalue()


def image(source, **fields):
    """A content part, from a seed, a picture, a file's bytes, or a path or URL."""
    if isinstance(source, int):
        source = drawing(source)
    if isinstance(source, Image.Image):
        source = file_bytes(source)
    if isinstance(source, bytes):
        source = "data:image/png;base64," + base64.b64encode(source).decode()
    return {"type": "image_url", "image_url": {"url": str(source), **fields}}


def messages(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def chat(*parts, **fields):
    return {"messages": messages(*parts), "max_tokens": 3, "logprobs": True, "top_logprobs": 5, **fields}


def choose(*parts, choices):
    return {"messages": messages(*parts), "structured_outputs": {"choice": choices}}


def classify(*parts, choices, **fields):
    return {"messages": messages(*parts), "structured_outputs": {"classify": {"choices": choices, **fields}}}


def encode(*parts, **fields):
    return {"input": list(parts), **fields}


def tensor_of(item):
    """Of an entry in the `data` of an encode response."""
    return np.load(io.BytesIO(base64.b64decode(item["embedding"])))


def url_of(body):
    if isinstance(given := body.get("input"), list) and given and isinstance(given[0], dict):
        return "/v1/encode"
    is_chat = body.keys() & {"max_tokens", "max_completion_tokens", "structured_outputs"}
    return "/v1/chat/completions" if is_chat else "/v1/embeddings"


def batch_line(custom_id, body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url_of(body), "body": body}, ensure_ascii=False)


def write_batch(path, bodies):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(batch_line(f"id-{index}", body) + "\n" for index, body in enumerate(bodies))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_pictures(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        drawing(seed).save(folder / name, "PNG")
    return folder


def read_bodies(path):
    return [row["response"]["body"] for row in read_rows(path)]


def numbers(response):
    """All of an answer that the model computed."""
    if "data" in response:
        return [value for row in response["data"] for value in row["embedding"]]
    choice = response["choices"][0]
    if "choice_logprobs" in choice:
        return [row["logprob"] for row in choice["choice_logprobs"]]
    return [rival["logprob"] for token in choice["logprobs"]["content"] for rival in token["top_logprobs"]]


def words(response):
    """What a chat answer says, and why it ended. Nothing for embeddings."""
    return [(choice["message"]["content"], choice["finish_reason"]) for choice in response.get("choices", [])]


def assert_same(got, wanted, tolerance=1e-3):
    for one, other in zip(got, wanted, strict=True):
        np.testing.assert_equal(words(one), words(other))
        np.testing.assert_allclose(numbers(one), numbers(other), atol=tolerance, rtol=0)


def differ(one, other):
    return np.abs(np.subtract(numbers(one)[:5], numbers(other)[:5])).max() > 0.01


def encoded(*responses):
    return sum(item["encoded"] for response in responses for item in response["prefill_pool"]["items"])


def cached_tokens(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]
