"""`Pool.ask`, and the programs that it runs in."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pydantic import BaseModel, ConfigDict, model_validator

from prefill_pool.api import AskStage, Pool, SetupError
from tests.support.clips import clip_bytes, footage
from tests.support.samples import choose, classify, drawing, image
from tests.support.server import Server
from tests.support.tiny_model import write_tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


class Pet(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: Literal["cat", "dog"]
    asleep: bool


class Unicorn(Pet):
    @model_validator(mode="after")
    def _refuse(self):
        raise ValueError("there are none")


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


class TestOnePool:
    @pytest.fixture(scope="class")
    @staticmethod
    def pool(tmp_path_factory):
        model = write_tiny_model(tmp_path_factory.mktemp("video"), takes_video=True)
        with Pool(model=str(model), precision="f32", in_process=True) as pool:
            yield pool

    @pytest.mark.parametrize(("name", "mode"), [("a.jpg", "CMYK"), ("b.png", "RGBA"), ("c.tiff", "RGB")])
    def test_a_path_bytes_and_a_pillow_image_are_one_picture(self, pool, tmp_path, name, mode):
        (exif := Image.Exif())[274] = 6  # lying on its side
        drawing(ord(name[0])).convert(mode).save(path := tmp_path / name, exif=exif)
        [first] = pool.ask(tmp_path, "Which?", choices=["cat", "dog"])
        encoded = pool.stats()["tiles"]["encoded"]
        others = list(
            pool.ask([path, str(path), path.read_bytes(), Image.open(path)], "Which?", choices=["cat", "dog"])
        )
        assert [answer.file for answer in (first, *others)] == [name, str(path), str(path), "item 2", "item 3"]
        assert [answer.probability for answer in others] == pytest.approx([first.probability] * 4, abs=1e-4)
        assert pool.stats()["tiles"]["encoded"] == encoded

    def test_an_array_is_the_picture_with_its_pixels(self, pool):
        def chances(media):
            return [answer.scores["cat"] for answer in pool.ask(media, "Which?", choices=["cat", "dog"])]

        rgb, grey = np.asarray(drawing(1)), np.asarray(drawing(1).convert("L"))
        [of_rgb, of_grey], encoded = chances([drawing(1), drawing(1).convert("L")]), pool.stats()["tiles"]["encoded"]
        for media, wanted in [
            (rgb, [of_rgb]),
            (np.stack([rgb, rgb]), [of_rgb, of_rgb]),
            ([rgb / 255, np.asfortranarray(rgb), grey, grey[..., None]], [of_rgb, of_rgb, of_grey, of_grey]),
        ]:
            assert chances(media) == pytest.approx(wanted, abs=1e-4)
        assert pool.stats()["tiles"]["encoded"] == encoded
        doubtful = [rgb.transpose(2, 0, 1), rgb.astype(float), rgb.astype(int), rgb * np.nan, rgb[:0], None]
        for index, answer in enumerate(pool.ask(doubtful, "What?")):
            assert answer.error.startswith(f"cannot read item {index}: it")

    def test_ids_name_the_answers_and_decide_nothing(self, pool, tmp_path):
        drawing(2).save(path := tmp_path / "a.png")
        pairs = [("007", drawing(1)), ("007", path), (0, "absent.png")]
        named = list(pool.ask(pairs, "Which?", choices=["cat", "dog"]))
        plain = pool.ask(np.array([drawing(1), path], dtype=object), "Which?", choices=["cat", "dog"])
        assert [answer.file for answer in named] == ["007", "007", "0"] and "absent.png" in named[2].error
        assert [answer.scores for answer in named[:2]] == [pytest.approx(answer.scores, abs=1e-4) for answer in plain]

    def test_a_system_prompt_is_a_first_message(self, pool):
        body = classify(image(1), "Which?", choices=["cat", "dog"])
        body["messages"].insert(0, {"role": "system", "content": "Be brief."})
        wanted = {score["choice"]: score["prob"] for score in pool.answer(body)["choices"][0]["choice_logprobs"]}
        [told], [untold] = (
            pool.ask(drawing(1), "Which?", choices=["cat", "dog"], system=s) for s in ("Be brief.", None)
        )
        assert told.scores == pytest.approx(wanted, abs=1e-4) != untold.scores

    def test_a_model_gives_the_instance_of_what_its_schema_gives(self, pool):
        def asked(schema, max_tokens=80):
            return next(pool.ask(drawing(1), "What?", schema=schema, max_tokens=max_tokens))

        assert asked(Pet).value == Pet(**asked(Pet.model_json_schema()).value)
        assert (short := asked(Pet, max_tokens=2)).cut and short.value is None and short.answer
        assert "is no valid Unicorn: there are none" in asked(Unicorn).error

    def test_a_video_is_taken_as_a_path_or_as_bytes(self, pool, tmp_path):
        (path := tmp_path / "clip.mp4").write_bytes(clip_bytes(footage(2)))
        one, other = pool.ask([path, path.read_bytes()], "Which?", choices=["cat", "dog"])
        assert one.error is None and one.probability == pytest.approx(other.probability, abs=1e-4)

    def test_answers_stream_in_order_from_an_endless_source(self, pool):
        answers = pool.ask(map(drawing, itertools.count()), "One?", "Two?", max_tokens=2)
        seen = [(answer.file, answer.question) for answer in itertools.islice(answers, 3)]
        assert seen == [("item 0", "One?"), ("item 0", "Two?"), ("item 1", "One?")]
        answers.close()

    def test_a_bad_item_fails_alone_and_a_bad_question_at_once(self, pool):
        absent, junk, good = pool.ask(["absent.png", b"junk", drawing(1)], "What?", max_tokens=1)
        assert "cannot read absent.png" in absent.error and "item 1" in junk.error and good.error is None
        with pytest.raises(SetupError, match="choices"):
            pool.ask([], "What?", choices="cat")


def test_a_stage_adds_what_ask_answers_however_a_column_holds_its_pictures(tiny_model, tmp_path):

    questions = [{"name": "which", "text": "Which?", "choices": ["cat", "dog"]}, {"text": "What?", "schema": Pet}]
    stage = AskStage(
        "photo", questions, scores=True, pool=None, model=str(tiny_model), in_process=True, precision="f32"
    )
    drawing(1).save(path := tmp_path / "a.png")
    pixels = np.array(drawing(1))
    with stage._pool as pool:
        [which], [pet] = pool.ask(path, "Which?", choices=["cat", "dog"]), pool.ask(path, "What?", schema=Pet)
        wanted = {"which": which.answer, "which_probability": which.probability}
        wanted |= {f"which_p_{choice}": share for choice, share in which.scores.items()}
        wanted |= {"q2_kind": pet.value.kind, "q2_asleep": pet.value.asleep, "q2_cut": False, "ask_error": None}
        for photos in [
            [str(path)],
            [path.read_bytes()],
            [{"bytes": path.read_bytes(), "path": "gone.png"}],
            pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([pixels])),
        ]:
            added = stage(pa.table({"photo": photos, "error": ["theirs"]})).drop_columns("photo")
            assert added.to_pylist() == [pytest.approx({"error": "theirs", **wanted}, abs=1e-4)]
        failed = stage(pa.table({"photo": [None], "error": ["theirs"]})).drop_columns("photo")
        assert failed.schema == added.schema and "cannot read" in failed["ask_error"][0].as_py()
        for batch, cause in [
            ({"photo": [path]}, "batch_format"),
            (pa.table({"image": [b""]}), "no column 'photo'"),
            (pa.table({"photo": [b""], "which": [1]}), "'which' already"),
        ]:
            with pytest.raises(SetupError, match=cause):
                stage(batch)


@pytest.mark.ray
def test_it_works_in_a_notebook(tiny_model):
    cells = [
        f"from prefill_pool.api import Pool; from PIL import Image; pool = Pool(model={str(tiny_model)!r})",
        "print(next(pool.ask(Image.new('RGB', (9, 9)), 'Which?', choices=['cat', 'cot'])).answer)",
        f"table = pool.table({str(EXAMPLES / 'shapes')!r}, 'What?', max_tokens=1); pool.close()",
    ]
    script = f"""
from jupyter_client.manager import run_kernel
with run_kernel() as kernel:
    for cell in {cells!r}:
        reply = kernel.execute_interactive(cell, timeout=120, output_hook=lambda message: print(message["content"]))
        assert reply["content"]["status"] == "ok"
"""
    shown = python("-c", script)
    assert re.search(r"'text': 'c[ao]t", shown) and '<progress value="3" max="3">' in shown


@pytest.mark.thorough
@pytest.mark.ray
def test_a_program_keeps_the_ray_that_it_already_runs(tiny_model, tmp_path):
    script = f"""
import os, pathlib
from prefill_pool.configs.quiet import quiet_head_environment
from prefill_pool.api import Pool
os.environ.update(quiet_head_environment(pathlib.Path({str(tmp_path)!r})))
import ray
from PIL import Image
ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
ray.init(include_dashboard=False, namespace="theirs")
with Pool(model={str(tiny_model)!r}) as pool:
    print(next(pool.ask(Image.new("RGB", (9, 9)), "What?", max_tokens=1)).error)
print(ray.get(ray.remote(lambda: "still here").remote()), ray.get_runtime_context().namespace)
"""
    assert python("-c", script).endswith("None\nstill here theirs\n")


@pytest.mark.thorough
@pytest.mark.ray
def test_the_ray_data_example_labels_a_parquet_file_on_a_servers_pool(tiny_model, tmp_path):
    drawing(1).save(path := tmp_path / "a.png")
    pq.write_table(pa.table({"id": ["007", "008"], "image": [path.read_bytes(), b"junk"]}), tmp_path / "in.parquet")
    with Server(tiny_model, tmp_path / "state", workers=1) as server:
        on_its_ray = {"RAY_ADDRESS": server.ray_address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        python(EXAMPLES / "ray_data.py", tmp_path / "in.parquet", tmp_path / "out", **on_its_ray)
        body = choose(image(1), "Which shape is this?", choices=["circle", "square", "triangle"])
        [wanted] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    table = pq.read_table(tmp_path / "out").sort_by("id")
    good, bad = table.to_pylist()
    assert (good["id"], good["shape"], good["error"]) == ("007", wanted["message"]["content"], None)
    assert table.schema.field("listing_filled").type == pa.bool_() and "cannot read" in bad["error"]
