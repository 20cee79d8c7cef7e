"""One suite for running again, over every door, backend and sink. Each test holds for all of them alike."""

import json
import logging
import re
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pyarrow.parquet as pq
import pytest

from prefill_pool.api import Pool, SetupError
from prefill_pool.storage.origins import FileOrigin
from tests.support.samples import batch_line, choose, drawing, image, read_bodies, read_rows, read_table
from tests.support.server import KEY, ThreadServer

NAMES = [f"{number}.png" for number in range(4)]
CHOICES = ["cat", "dog"]


def cards(path):
    _, *blocks = map(json.loads, re.findall('<script type="application/json">(.*)</script>', path.read_text()))
    return [row | {"file": card["file"], "thumbnail": card.get("thumbnail")} for card in blocks for row in card["rows"]]


READERS = {
    "csv": read_table,
    "jsonl": read_rows,
    "parquet": lambda path: pq.read_table(path).to_pylist(),
    "html": cards,
}


class Door(NamedTuple):
    """A kind of job about the files in `photos`. `wording` stands for whatever changes its question."""

    kind: str
    ending: str = ""

    def run(self, pool, wording=0, output="out", on_progress=lambda _: None, **options):
        """The last progress that it reported."""

        def note(progress):
            seen.append(progress)
            on_progress(progress)

        seen, text, options = [], f"Which{'?' * wording}", options | {"on_progress": note}
        if self.kind == "batch":
            lines = (
                batch_line(it.name, choose(image(it), text, choices=CHOICES)) for it in sorted(Path("photos").iterdir())
            )
            Path("in.jsonl").write_text("\n".join(lines))
            pool.run("in.jsonl", output, **options)
        elif self.kind == "convert":
            pool.convert("photos", output, to="doctags", max_tokens=2 + wording, detail="low", **options)
        else:
            agree = {"agree": 0.9} if self.kind == "agree" else {}
            pool.table("photos", text, choices=CHOICES, output=f"{output}.{self.ending}", **agree, **options)
        return seen[-1]

    def answers(self, output="out"):
        """What its user finds in the output, row by row."""
        if self.kind == "batch":
            return [round(body["choices"][0]["choice_logprobs"][0]["logprob"], 1) for body in read_bodies(Path(output))]
        if self.kind == "convert":
            return [path.read_text() for path in sorted(Path(output).glob("*.doctags"))]
        rows = READERS[self.ending](Path(f"{output}.{self.ending}"))
        return [
            (row["answer"], pytest.approx(float(row["probability"]), abs=2e-3), row.get("thumbnail")) for row in rows
        ]


DOORS = [*(Door("ask", ending) for ending in READERS), Door("agree", "csv"), Door("convert"), Door("batch")]
CASES = [(door, backend) for door in DOORS for backend in ("pool", "server", "server's batch")]
CASES.remove((Door("batch"), "server"))  # A batch file always goes as a batch.


@pytest.fixture(scope="module")
def pools(tiny_model, tmp_path_factory):
    """Their default details differ, which must not keep them from sharing answers."""
    with (
        mock.patch("prefill_pool.pipeline.backends.remote._POLL_S", 0.02),
        mock.patch("prefill_pool.server.dispatcher._POLL_S", 0.02),
        ThreadServer(tiny_model, tmp_path_factory.mktemp("server") / "state") as server,
        Pool(server=server.url, api_key=KEY, detail="low") as there,
        Pool(model=str(tiny_model), precision="f32", in_process=True, detail="low") as here,
    ):
        yield {"pool": here, "server": there, "server's batch": there}


@pytest.fixture(params=CASES, ids=lambda case: "-".join(filter(None, [*case[0], case[1]])))
def case(request, monkeypatch):
    if request.param[1] == "server's batch":
        monkeypatch.setattr("prefill_pool.data.sources.find._SMALL_JOB_PICTURES", 0)
    return request.param


@pytest.fixture
def door(case):
    return case[0]


@pytest.fixture
def pool(pools, case):
    return pools[case[1]]


@pytest.fixture(autouse=True)
def among_photos(tmp_path, monkeypatch):
    """The photos are links, so that their files can go away while they are still listed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prefill_pool.storage.reader.is_settled", lambda *_: True)
    monkeypatch.setattr(logging.getLogger("prefill_pool"), "handlers", [])
    for folder in ("disk", "photos"):
        Path(folder).mkdir()
    for seed, name in enumerate(NAMES):
        drawing(seed).save(f"disk/{name}")
        Path("photos", name).symlink_to(f"../disk/{name}")


def counts(progress):
    return progress.answered, progress.kept, progress.failed


def test_a_stopped_job_goes_on_and_then_reads_and_asks_nothing(case, door, pool, monkeypatch):
    def stop(progress):
        if progress.answered >= 2:
            raise KeyboardInterrupt

    completed = pool.stats()["requests"]["completed"]
    with pytest.raises(KeyboardInterrupt):
        door.run(pool, on_progress=stop)
    progress = door.run(pool)
    if case[1] == "server's batch":  # It has gone on there, and is found again.
        assert counts(progress) == (4, 0, 0) and pool.stats()["requests"]["completed"] - completed == 4
    else:
        assert counts(progress) == (2, 2, 0)
    door.run(pool, output="fresh")
    assert door.answers() == door.answers("fresh") and len(door.answers()) == 4
    if door.ending != "html":  # A gallery draws its thumbnails anew.
        monkeypatch.setattr(FileOrigin, "read", lambda *_: pytest.fail("an unchanged file was read"))
    assert counts(door.run(pool)) == (0, 4, 0)


def test_only_a_changed_file_is_asked_about_and_an_earlier_wording_or_version_costs_nothing(door, pool):
    door.run(pool)
    first = door.answers()
    assert counts(door.run(pool, wording=1)) == (4, 0, 0)
    drawing(9).save("disk/1.png")
    assert counts(door.run(pool)) == (1, 3, 0)
    door.run(pool, output="fresh")
    assert door.answers() == door.answers("fresh")
    drawing(1).save("disk/1.png")
    Path("photos/3.png").rename("photos/renamed.png")
    assert counts(door.run(pool)) == (0, 4, 0) and door.answers()[:4] == first


def test_answers_outlast_files_that_are_away_unless_they_are_known_to_be_outdated(door, pool):
    door.run(pool)
    before = door.answers()
    Path("disk").rename("away")
    progress = door.run(pool)
    assert (*counts(progress), progress.unverified) == (0, 4, 0, 4) and door.answers() == before
    Path("away").rename("disk")
    Path("disk/0.png").write_text("no picture")
    assert counts(door.run(pool)) == (0, 3, 1)
    shutil.rmtree("disk")
    assert [counts(door.run(pool)) for _ in range(2)] == [(0, 3, 1)] * 2


def test_another_backend_keeps_the_answers(door, pool, pools):
    other = pools["server" if pool is pools["pool"] else "pool"]
    door.run(pool)
    before = door.answers()
    assert counts(door.run(other)) == (0, 4, 0)
    for name in NAMES:
        Path("disk", name).touch()
    assert counts(door.run(other)) == (0, 4, 0) and door.answers() == before


@pytest.mark.parametrize("case", [case for case in CASES if case[0].kind != "convert"], indirect=True, ids=str)
def test_a_limit_bounds_the_new_answers_and_leaves_every_saved_one_in_the_output(door, pool):
    Path("photos/0.png").rename("0.png")
    Path("photos/1.png").rename("1.png")
    door.run(pool)
    saved = door.answers()
    for name in NAMES[:2]:
        Path(name).rename(f"photos/{name}")
    door.run(pool, limit=1)
    assert len(door.answers()) == 3 and door.answers()[1:] == saved


def test_a_second_job_is_refused_until_the_first_has_written_its_output(door, pool, monkeypatch):
    def try_another(*_):
        with pytest.raises(SetupError, match="another run is writing"):
            door.run(pool, wording=1)
        tries.append(1)

    def replace_and_try(path, target, replace=Path.replace):
        replace(path, target)
        if "out" in str(target) and "state" not in str(target):
            try_another()

    tries = []
    monkeypatch.setattr(Path, "replace", replace_and_try)
    door.run(pool)
    assert tries and len(door.answers()) == 4
