"""`ask --server` and a server's batch, resumed while media cannot be read."""

from prefill_pool.pipeline.backends.pool import Session
from prefill_pool.server.files import load
from prefill_pool.server.job import BatchFolder, run_batch
from tests.server.test_ask import Watched, ask
from tests.support.samples import chat, image, read_table, write_batch, write_pictures


def test_chats_keep_an_answer_whose_file_cannot_be_read_unless_they_ask_otherwise(server, tmp_path):
    photos = write_pictures(tmp_path / "photos", "a.png", "b.png")
    ask(Watched(server), photos)
    table = read_table(tmp_path / "out.csv")
    (photos / "a.png").unlink()
    (photos / "a.png").symlink_to("unmounted")
    result = ask(remote := Watched(server), photos)
    assert (result.progress.kept, result.progress.unverified) == (2, 1) and not remote.posts
    assert read_table(tmp_path / "out.csv") == table and "unverified" in result.stats["notices"][-1]
    assert ask(Watched(server), photos, detail="high").progress.failed == 1


def test_a_second_job_of_a_batch_keeps_the_rows_of_the_first(new_rig, tmp_path):
    photos = write_pictures(tmp_path / "photos", "a.png")
    rig = new_rig(state_dir=tmp_path, media_folders=[photos])
    (folder := BatchFolder.of(rig.settings, "batch_1")).path.mkdir(parents=True)
    write_batch(folder.input, [chat(image("a.png"))])
    rig.pool.start()
    try:
        run_batch(Session(rig.pool, rig.pipeline).backend(), rig.settings, "batch_1")
        rows = folder.rows.read_bytes()
        (photos / "a.png").unlink()
        run_batch(Session(rig.pool, rig.pipeline).backend(), rig.settings, "batch_1")
    finally:
        rig.pool.close()
    report = load(folder.report)
    assert folder.rows.read_bytes() == rows and report["request_counts"] == {"total": 1, "completed": 1, "failed": 0}
    assert "unverified" in report["stats"]["notices"][-1]
