"""`ask --server`, as plain requests and as a batch."""

import json
import shutil
from collections import Counter
from unittest import mock

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefill_pool.api import Pool
from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Precisions, Settings
from prefill_pool.data.questions import Question
from prefill_pool.jobs.ask import Ask
from prefill_pool.jobs.backends import server_backends
from prefill_pool.models.registry import load_model
from prefill_pool.pipeline.answering import Pipeline
from prefill_pool.pipeline.backends.remote import Remote
from prefill_pool.pipeline.templates import ChatTemplate
from tests.support.jobs import answer_of, pictured
from tests.support.processes import cli
from tests.support.samples import chat, drawing, image, read_table, write_batch, write_pictures
from tests.support.server import KEY, ThreadServer
from tests.support.site import serving

WHICH = Question(text="Which?", choices=["cat", "dog"])


def test_ask_on_a_server_gives_the_answers_of_requests_alone(server, tmp_path, alone):
    photos = write_pictures(tmp_path / "photos", "a.png", "b/c #1.png", "d.png")
    (photos / "broken.jpg").write_text("no picture")
    (photos / "clip.mp4").write_text("passed over")
    table, stats = tmp_path / "answers.csv", tmp_path / "stats.json"
    arguments = ["ask", photos, "Which?", "--choices", "cat,dog", "-o", table, "--detail", "low", *server.flags]
    result = cli(*arguments, "--stats", stats, "--limit", 3)
    assert result.returncode == 1 and "broken.jpg: cannot read broken.jpg" in result.stderr, result.stderr
    rows = read_table(table)
    assert [row["file"] for row in rows] == ["a.png", "b/c #1.png", "broken.jpg"]
    question = Question(text="Which?", choices=["cat", "dog"])
    for row in rows[:2]:
        [response] = alone(question.body(pictured(str(photos / row["file"])), "low"))
        wanted = answer_of(question, response)
        assert (row["answer"], float(row["probability"])) == (
            wanted.answer,
            pytest.approx(wanted.probability, abs=1e-3),
        )
    assert json.loads(stats.read_text())["tiles"]["total"] == 2
    assert "--workers does not go with --server" in cli(*arguments, "--workers", 2).stderr


class Watched(Remote):
    """Notes each POST, and can misstate the server's model."""

    def __init__(self, server, change_model=lambda model: None):
        super().__init__(server.url, KEY)
        self.posts, self._change_model = Counter(), change_model
        self._client.event_hooks["response"] = [self._note]

    def call(self, method, path, **options):
        result = super().call(method, path, **options)
        if path == "/v1/models":
            self._change_model(result["data"][0])
        return result

    def _note(self, response):
        if response.request.method == "POST":
            self.posts["busy" if response.status_code == 429 else response.url.path.rpartition("/")[2]] += 1


def ask(remote, photos, questions=(WHICH,), limit=None, on_progress=None, detail="low", output="out.csv"):
    job = Ask([photos], list(questions), photos.parent / output)
    return job.run(server_backends(remote, {"detail": detail}), limit, on_progress)


def ask_as_batch(*arguments, **options):
    with mock.patch("prefill_pool.data.sources.find._SMALL_JOB_PICTURES", 0):
        return ask(*arguments, **options)


def interrupt(_):
    raise KeyboardInterrupt


def assert_equal_tables(*paths):
    one, other = ([row | {"probability": float(row["probability"] or 0)} for row in read_table(path)] for path in paths)
    assert one == [pytest.approx(row, abs=1e-3) for row in other]


@pytest.fixture
def photos(tmp_path):
    return write_pictures(tmp_path / "photos", "a.png", "b.png", "c.png")


def test_chats_and_a_batch_give_equal_tables_and_stats(server, photos, tmp_path):
    (photos / "broken.jpg").write_text("no picture")
    (photos / "dangling.png").symlink_to("nowhere")
    questions = [WHICH, Question(text="What?", max_tokens=4)]
    as_chats = ask(chats := Watched(server), photos, questions, limit=9, output="chats.csv")
    as_batch = ask_as_batch(batch := Watched(server), photos, questions, limit=9, output="batch.csv")
    assert (chats.posts["completions"], chats.posts["batches"]) == (8, 0) and batch.posts == {"files": 1, "batches": 1}
    assert_equal_tables(tmp_path / "chats.csv", tmp_path / "batch.csv")
    for name in ("total", "answered", "failed", "left", "tiles", "first_error"):
        assert getattr(as_chats.progress, name) == getattr(as_batch.progress, name)
    assert as_chats.stats.keys() == as_batch.stats.keys()
    for group, part in as_chats.stats.items():
        if isinstance(part, dict):
            assert part.keys() == as_batch.stats[group].keys() and part.get("total") == as_batch.stats[group].get(
                "total"
            )
    assert (
        as_chats.stats["requests"]
        == as_batch.stats["requests"]
        == {"completed": 6, "failed": 3, "running": 0, "queued": 0}
    )


@pytest.mark.parametrize("pictures, batches", [(50, 0), (51, 1)])
def test_more_than_fifty_pictures_go_as_a_batch(server, tmp_path, pictures, batches):
    photos = write_pictures(tmp_path / "photos", *(f"{number}.png" for number in range(pictures)))
    progress = ask(remote := Watched(server), photos, limit=2).progress
    assert (remote.posts["batches"], progress.answered, progress.left) == (batches, 2, pictures - 2)


def test_answers_of_another_model_are_neither_kept_nor_saved(server, photos):
    ask(Watched(server), photos)
    with pytest.raises(SetupError, match="has changed during the run"):
        ask(Watched(server, lambda model: model.update(fingerprint="other", model_fingerprints=["other"])), photos)
    assert ask(Watched(server), photos).progress.kept == 3
    with pytest.raises(SetupError, match="earlier release"):
        ask(Watched(server, lambda model: model.pop("embedding_names")), photos)


def test_a_batch_that_was_begun_is_followed(server, photos, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ask_as_batch(Watched(server), photos, on_progress=interrupt)
    assert ask_as_batch(remote := Watched(server), photos).progress.answered == 3
    assert not remote.posts and len(read_table(tmp_path / "out.csv")) == 3


def test_a_full_queue_is_waited_out(server, photos):
    remote = Watched(server, lambda model: model.update(max_queued_requests=1000))
    progress = ask(remote, photos, [Question(text=f"{number}?", max_tokens=50) for number in range(3)]).progress
    assert remote.posts["busy"] and (progress.answered, progress.failed) == (9, 0)


@pytest.mark.parametrize("status, body", [(429, {}), (502, {}), (503, {"error": {"message": "gone", "code": "x"}})])
def test_a_fault_of_the_servers_ends_the_run_and_fails_no_row(monkeypatch, status, body):
    monkeypatch.setattr("time.sleep", lambda _: None)
    remote = Remote("127.0.0.1", None)
    transport = httpx.MockTransport(lambda _: httpx.Response(status, json=body))
    remote._client = httpx.Client(base_url=remote.url, transport=transport)
    with pytest.raises(SetupError, match=f"answered {status}"):
        remote.answer("/v1/chat/completions", {})


def test_the_fingerprint_changes_with_all_that_decides_answers(tiny_model, tmp_path):
    def fingerprint(folder=tiny_model, weights="stored", template="", precision="f32", **settings):
        model, precisions = load_model(str(folder), weights), Precisions("f32", precision)
        return Pipeline(model, ChatTemplate(template), Settings(**settings), precisions, None).system_fingerprint()

    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert fingerprint(copy, port=1) == fingerprint()
    (copy / "generation_config.json").write_text('{"eos_token_id": 7}')
    changes = {"folder": copy, "weights": "int8", "template": "other", "precision": "bf16", "detail": "low"}
    assert len({fingerprint(), *(fingerprint(**{name: value}) for name, value in changes.items())}) == 6


def test_a_batch_asks_only_a_manifests_new_rows_and_agrees_with_chats(server, photos, tmp_path):
    def run(*rows, output="out.csv"):
        (manifest := tmp_path / "m.csv").write_text("\n".join(["sku,photo", *rows]))
        return ask(Watched(server), manifest, [Question(text="{sku}?", choices=["cat", "dog"])], output=output).progress

    rows = [f"{number:03},photos/a.png" for number in range(50)]
    run(*rows[:49])
    progress = run("new,photos/b.png", *rows, "lost,photos/lost.png")
    assert (progress.answered, progress.kept, progress.failed) == (2, 49, 1)
    assert progress.first_error.startswith("photos/lost.png: cannot read photos/lost.png")
    run("new,photos/b.png", *rows[48:], output="chats.csv")
    table, chats = read_table(tmp_path / "out.csv"), read_table(tmp_path / "chats.csv")
    for one, other in zip([table[0], *table[49:51]], chats, strict=True):
        assert (one["sku"], float(one["probability"])) == (
            other["sku"],
            pytest.approx(float(other["probability"]), abs=1e-3),
        )
    assert run("new,photos/b.png", *rows).kept == 51


def test_a_manifests_urls_and_bytes_reach_a_server_that_may_fetch_nothing(server, photos, tmp_path):
    with serving(photos) as site:
        cells = [{"path": f"{site}/a.png?key=1"}, {"bytes": (photos / "b.png").read_bytes()}, {"path": "photos/c.png"}]
        pq.write_table(pa.table({"photo": cells}), tmp_path / "m.parquet")
        ask(Watched(server), tmp_path / "m.parquet")
    ask(Watched(server), photos, output="files.csv")
    got, wanted = ([float(row["probability"]) for row in read_table(tmp_path / it)] for it in ("out.csv", "files.csv"))
    assert got == pytest.approx(wanted, abs=1e-3)


def test_submit_leaves_the_web_to_the_server_and_then_keeps_answers_about_unchanged_or_lost_pictures(
    tiny_model, photos, tmp_path
):
    with (
        serving(photos) as site,
        ThreadServer(tiny_model, tmp_path / "state", media_hosts=["127.0.0.1"]) as server,
        Pool(server=server.url, api_key=KEY) as pool,
    ):
        files = write_batch(tmp_path / "in", [chat(image(f"{site}/{it}.png")) for it in "abc"]), tmp_path / "out"
        assert pool.run(*files).progress.answered == 3 and len(server.openai.files.list(purpose="vision").data) == 0
        (photos / "a.png").unlink()
        drawing(9).save(photos / "b.png")
        progress = pool.run(*files).progress
    assert (progress.answered, progress.kept, progress.unverified) == (1, 2, 1)
