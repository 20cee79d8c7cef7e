"""`Pool.ask`, and the programs that it runs in."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from prefill_pool.api import Pool, SetupError
from tests.support.clips import clip_bytes, footage
from tests.support.samples import drawing, write_pictures
from tests.support.tiny_model import write_tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=280)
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


@pytest.mark.ray
def test_it_works_in_a_notebook(tiny_model):
    cells = [
        f"from prefill_pool.api import Pool; from PIL import Image; pool = Pool(model={str(tiny_model)!r})",
        "print(next(pool.ask(Image.new('RGB', (9, 9)), 'Which?', choices=['cat', 'cot'])).answer); pool.close()",
    ]
    script = f"""
from jupyter_client.manager import run_kernel
with run_kernel() as kernel:
    for cell in {cells!r}:
        assert kernel.execute_interactive(cell, timeout=120)["content"]["status"] == "ok"
"""
    assert python("-c", script).split()[-1] in ("cat", "cot")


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


@pytest.mark.ray
def test_the_ray_data_example_labels_every_picture(tiny_model, tmp_path):
    printed = python(EXAMPLES / "ray_data.py", write_pictures(tmp_path, "a.png", "b.png"), tiny_model)
    assert printed.count("'probability': 0.") + printed.count("'probability': 1.") == 2
