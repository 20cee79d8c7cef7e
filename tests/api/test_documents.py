"""Questions about pages, from requests, batches and `Pool.ask`."""

import gc
import io
import json
import weakref
import zipfile
from collections import Counter

import pytest
from PIL import Image

from prefill_pool.api import Pool, RequestError, SetupError
from prefill_pool.media import pages, pdf_process
from prefill_pool.pipeline import items
from prefill_pool.storage import content, origins
from prefill_pool.storage.origins import Lease
from tests.support.documents import numbered_pdf, pdf, stream, text, tiff
from tests.support.samples import assert_same, chat, drawing, encoded, image, read_bodies, read_rows, write_batch

CHOICES = {"choices": ["cat", "dog"]}


@pytest.fixture(scope="module")
def pool(tiny_model):
    with Pool(model=str(tiny_model), precision="f32", in_process=True, detail="low") as pool:
        yield pool


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.pdf").write_bytes(numbered_pdf(3))
    (folder / "b.pdf").write_bytes(pdf(text("Alone")))
    (folder / "c.pdf").write_bytes(pdf("", "", user_password="secret"))
    (folder / "d.tif").write_bytes(tiff(drawing(1), drawing(2)))
    drawing(3).save(folder / "e.png")
    return folder


def page_batch(path, document, numbers, questions=1):
    asked = [(page, f"{n}?") for page in numbers for n in range(questions)]
    return write_batch(path, [chat(image(f"{document}#page={page}"), it, max_tokens=1) for page, it in asked])


def test_a_page_is_answered_as_its_picture_is_and_only_that_reaches_a_worker(rig, alone, folder):
    prepared = rig.prepare(body := chat(image(f"{folder}/a.pdf#page=2"), "What?"))
    [sent] = prepared.media.values()
    response = rig.answer(body)
    assert_same([response], alone(chat(image(Image.open(io.BytesIO(sent))), "What?")))
    assert response["prefill_pool"]["items"][0]["pages"] == 3


def test_a_tiff_of_several_pages_needs_one_named(rig, alone, folder):
    with pytest.raises(RequestError, match="it has 2 pages: name one") as caught:
        rig.prepare(chat(image(folder / "d.tif")))
    assert caught.value.status == 400
    responses = rig.together(*(chat(image(f"{folder}/{name}")) for name in ("d.tif#page=1", "d.tif#page=2", "e.png")))
    assert_same(responses, alone(*(chat(image(seed)) for seed in (1, 2, 3))))
    assert [it["prefill_pool"]["items"][0].get("pages") for it in responses] == [2, 2, None]


def test_only_the_edited_page_is_encoded_and_answered_again(tiny_model, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(numbered_pdf(3))
    batch = page_batch(tmp_path / "batch", path, (1, 2, 3))
    with Pool(model=str(tiny_model), precision="f32", in_process=True, detail="low") as pool:
        assert pool.run(batch, tmp_path / "out").progress.tiles_encoded == 3
        path.write_bytes(pdf(text("Page 1"), "0 0 300 300 re f", text("Page 3")))
        pool.run(batch, tmp_path / "fresh")
        assert [encoded(body) for body in read_bodies(tmp_path / "fresh")] == [0, 1, 0]
        progress = pool.run(batch, tmp_path / "out").progress
    assert (progress.kept, progress.answered) == (2, 1)


@pytest.mark.parametrize("way", ["batch", "ask", "agree", "one request at a time"])
def test_a_document_is_read_hashed_and_sent_once_and_each_page_is_drawn_once(pool, tmp_path, monkeypatch, way):
    ballast = stream(way.encode().ljust(3_000_000))
    (path := tmp_path / "a.pdf").write_bytes(pdf(*(text(n) for n in range(1000)), objects=[ballast]))
    counts, blake3, ask = Counter(), content.blake3, pdf_process._Child.ask
    monkeypatch.setattr(origins, "is_settled", lambda *_: True)
    monkeypatch.setattr(content, "blake3", lambda data: counts.update(["read"] * (len(data) > 3e6)) or blake3(data))
    monkeypatch.setattr(pdf_process._Child, "ask", lambda *given: counts.update(given[2].split()[:1]) or ask(*given))
    batch = page_batch(tmp_path / "batch", path, numbers := (1, 500, 1000), questions=2)
    if way == "batch":
        assert pool.run(batch, tmp_path / "out").progress.answered == 6
    elif way == "one request at a time":
        assert all(pool.answer(row["body"]) for row in read_rows(batch))
    else:
        answers = pool.ask(path, "A?", "B?", pages=numbers, agree=0.9 if way == "agree" else None, **CHOICES)
        assert [answer.error for answer in answers] == [None] * 6
    assert counts == {"read": 1, "open": 1, "draw": 3}


def test_a_document_is_let_go_when_nobody_has_asked_for_a_while(rig, folder):
    rig.answer(chat(image(f"{folder}/a.pdf#page=1")))
    held = weakref.ref(rig.reader.lease(str(folder / "a.pdf")).content)
    holders = [child for child in pdf_process._children if child.holds is pages._document(held()).opened()._token]
    pages._latest.forget()
    gc.collect()
    assert held() is None and [child.holds for child in holders] == [None]


def test_the_limit_on_a_request_counts_its_pages_and_not_their_document(rig, tmp_path, monkeypatch):
    (path := tmp_path / "a.pdf").write_bytes(pdf(text("One"), text("Two"), objects=[stream(bytes(500_000))]))
    body = chat(image(f"{path}#page=1", detail="low"), image(f"{path}#page=2", detail="low"))
    monkeypatch.setattr(items, "MAX_MEDIA_BYTES", 400_000)
    prepared = rig.prepare(body)
    assert prepared.leases == tuple(Lease(content.content_of(data)) for data in prepared.media.values())
    monkeypatch.setattr(items, "MAX_MEDIA_BYTES", sum(map(len, prepared.media.values())) - 1)
    with pytest.raises(RequestError, match="its media pass the limit"):
        rig.prepare(body)


@pytest.mark.parametrize("line_fingerprints", [True, False])
def test_answers_about_pages_stay_unverified_while_their_document_is_away(pool, folder, tmp_path, line_fingerprints):
    batch, output = page_batch(tmp_path / "batch", folder / "a.pdf", (1, 2)), tmp_path / "out"
    pool.run(batch, output)
    rows = [{k: v for k, v in row.items() if line_fingerprints or k != "line_fingerprint"} for row in read_rows(output)]
    output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "a.pdf").unlink()
    assert pool.run(batch, output).progress.unverified == 2
    assert read_bodies(output) == [row["response"]["body"] for row in rows]


def test_ask_gives_the_chosen_pages_of_a_folder_and_a_bad_file_fails_alone(pool, folder, caplog):
    answers = {answer.file: answer for answer in pool.ask(folder, "Which?", pages="1,3-", **CHOICES)}
    assert [*answers] == ["a.pdf#page=1", "a.pdf#page=3", "b.pdf", "c.pdf", "d.tif#page=1", "e.png"]
    assert [name for name, it in answers.items() if it.error] == ["c.pdf"] and "password" in answers["c.pdf"].error
    assert [answer.file for answer in pool.ask(folder, "Which?", pages=[4], **CHOICES)] == ["c.pdf", "e.png"]
    assert "Passing over a.pdf: its last page is 3" in caplog.text


def test_ask_expands_paths_and_bytes_alike_and_leaves_a_named_page_as_it_is(pool, folder):
    path = folder / "d.tif"
    media = [path, path.read_bytes(), ("id", str(path)), f"{path}#page=2"]
    answers = list(pool.ask(media, "Which?", pages="all", **CHOICES))
    names = [f"{name}#page={page}" for name in (path, "item 1", "id") for page in (1, 2)]
    assert [answer.file for answer in answers] == [*names, f"{path}#page=2"]
    wanted = pool.ask([drawing(seed) for seed in (1, 2, 1, 2, 1, 2, 2)], "Which?", **CHOICES)
    assert [it.probability for it in answers] == pytest.approx([it.probability for it in wanted], abs=1e-4)


def test_ask_expands_a_member_of_an_archive(pool, folder):
    with zipfile.ZipFile(path := folder / "all.zip", "w") as archive:
        archive.write(folder / "d.tif", "scans/d.tif")
    answers = pool.ask(f"{path}#member=scans/d.tif", "Which?", pages=[2], **CHOICES)
    assert [(it.file, it.error) for it in answers] == [(f"{path}#member=scans/d.tif#page=2", None)]


def test_ask_without_pages_gives_all_of_a_folders_pages(pool, folder):
    files = [[answer.file for answer in pool.ask(folder, "Which?", pages=pages, **CHOICES)] for pages in (None, "all")]
    assert files[0] == files[1] and "a.pdf#page=3" in files[0]
    several, one = pool.ask([folder / "a.pdf", (folder / "b.pdf").read_bytes()], "Which?", **CHOICES)
    assert "it has 3 pages" in several.error and not one.error
    with pytest.raises(SetupError, match="is no page"):
        pool.ask(folder, "Which?", pages="first")
