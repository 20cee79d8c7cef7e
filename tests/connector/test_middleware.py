"""What the middleware makes of requests."""

import contextlib
import io
from types import SimpleNamespace

import fakeredis
import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from PIL import Image, ImageOps

from prefill_pool.media.pictures import Picture
from prefill_pool_vllm.middleware import PrefillPoolMiddleware
from tests.connector.stand_ins import CHAT, Engine, vllm_config
from tests.support.odd_pictures import CORRECTED, REFUSED, deep_png, png_chunk, with_chunks
from tests.support.profiles import SRGB
from tests.support.samples import chat, drawing, file_bytes, image


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine(tiny_model, fakeredis.FakeRedis(server=fakeredis.FakeServer()))


@pytest.fixture(scope="module")
def echo(tiny_model):
    app = FastAPI()
    app.add_middleware(PrefillPoolMiddleware)
    app.state.vllm_config, app.state.args = vllm_config(tiny_model), SimpleNamespace(enable_mm_embeds=False)

    @app.post("/{path:path}")
    def route(body: dict):
        return body

    with TestClient(app) as client:
        return client


def test_a_clients_uuid_gives_way_to_the_pictures_own(echo, engine):
    tools = [{"function": {"parameters": {"properties": {"uuid": {"type": "string"}, "image_url": {}}}}}]
    short = {"image_url": image(1)["image_url"]["url"]}
    sent = chat(image(1) | {"uuid": engine.uuid(2)}, short, "é", tools=tools)
    ticket = {"uuid": engine.uuid(1)}
    assert echo.post(CHAT, json=sent).json() == chat(image(1) | ticket, short | ticket, "é", tools=tools)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,!"}},
        {"type": "image_url", "image_url": None},
        {"type": "image_url", "url": None},
        {"type": "text", "text": "", "image_url": image(1)["image_url"]},
        {"type": "input_image", "image_url": "file:///a.png"},
        {"video_url": {"url": image(1)["image_url"]["url"]}},
        {"image_pil": None},
    ],
)
def test_other_parts_lose_their_uuids_wherever_they_lie(engine, part):
    for place in (chat, lambda part: {"content_parts": [part]}, lambda part: {"input": [[{"output": [part]}]]}):
        assert engine.rewritten(place(part | {"uuid": engine.uuid(1)})) == place(part)


def test_options_and_routes_that_show_uuids_get_no_ticket(engine):
    assert engine.uuid(1, mm_processor_kwargs={})
    assert not engine.uuid(1, mm_processor_kwargs={"do_image_splitting": False})
    assert not engine.uuid(1, media_io_kwargs={"image": {"image_mode": "L"}})
    assert engine.rewritten(chat(image(1) | {"uuid": "a"}), f"{CHAT}/render") == chat(image(1))


@pytest.mark.parametrize(
    ("body", "named"),
    [({"features": {"mm_hashes": {"image": ["a"]}}}, "mm_hashes"), (chat({"image_embeds": {}}), "--enable-mm-embeds")],
)
def test_other_ways_into_vllms_caches_are_refused(echo, body, named):
    response = echo.post("/inference/v1/generate", json=body)
    assert response.status_code == 400 and named in response.text


def test_a_body_that_is_no_json_is_left_to_the_route(echo):
    assert echo.post(CHAT, content=b"{", headers={"content-type": "application/json"}).status_code == 422


def turned(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return file_bytes(drawing(1), format, exif=exif)


def test_a_file_with_a_ticket_has_the_same_pixels_in_both_engines(engine):
    files = [turned(format, orientation) for format in ("JPEG", "PNG", "WEBP") for orientation in range(10)]
    files += [file_bytes(drawing(1).convert(mode)) for mode in ("L", "P", "1")]
    files.append(file_bytes(drawing(1), "JPEG", icc_profile=SRGB))
    for file in [*files, file_bytes(drawing(1).convert("CMYK"), "JPEG")]:
        theirs = Image.open(io.BytesIO(file))
        with contextlib.suppress(Exception):
            theirs = ImageOps.exif_transpose(theirs)
        assert engine.uuid(file) and next(Picture(file, "").frames()).tobytes() == theirs.convert("RGB").tobytes()


def test_a_file_that_they_may_decode_differently_has_none(engine):
    png = turned("PNG", 6)
    start, end = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
    files = [
        png[:start] + png[end:-12] + png[start:end] + png[-12:],  # turned by a chunk after the pixels
        file_bytes(drawing(1).convert("RGBA")),
        file_bytes(drawing(1).convert("P"), transparency=0),
        file_bytes(drawing(1).convert("L").convert("I;16")),
        file_bytes(drawing(1), "TIFF", dpi=(200, 100)),
        with_chunks(file_bytes(drawing(1)), png_chunk(b"tEXt", b"note\0eXIf")),
        deep_png(np.asarray(drawing(1), "u2") * 16),
        *CORRECTED.values(),
        REFUSED["raw.tif"],
        b"%PDF-1.7",
    ]
    assert [engine.uuid(file) for file in files] == [None] * len(files)
