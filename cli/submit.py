"""Sends a batch and its local media to a server, follows its job, and brings the rows home."""

import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any, BinaryIO

from blake3 import blake3
from cachetools import LRUCache

from ..configs.errors import RequestError, SetupError
from ..media.reader import ALLOW_ALL, UPLOAD_ID, MediaReader, is_local, upload_url
from ..pipeline.batch import Batch
from ..pipeline.batch_buckets import media_sources
from ..pipeline.batch_input import parse_line
from ..pipeline.bodies import CHAT_URL
from ..pipeline.runner import OnProgress, Progress, Result
from .remote import NotFound, Remote
from .uploads import Upload

_POLL_S = 0.5


def submit(input_path: Path, output_path: Path, remote: Remote, on_progress: OnProgress) -> Result:
    """A note beside the output names the batch until its rows are home, so that a rerun finds it again."""
    note = batch_note(output_path)
    with Batch(input_path, output_path) as batch, tempfile.TemporaryFile() as scratch:
        content = _write_uploadable(batch, remote, scratch)
        record = _reattach(note, content, remote)
        if record is None:
            scratch.seek(0)
            fields = {"input_file_id": remote.upload(scratch, input_path.name, "batch"), "endpoint": CHAT_URL}
            record = remote.call("POST", "/v1/batches", json=fields | {"metadata": {"name": input_path.name}})
            note.write_text(f"{record['id']} {content}\n")
        record, progress = _follow(record, batch.total, remote, on_progress)
        scratch.seek(0)
        scratch.truncate()
        for file_id in filter(None, [record["output_file_id"], record["error_file_id"]]):
            remote.download(file_id, scratch)
        scratch.seek(0)
        for row in map(json.loads, scratch):
            batch.write(row)
            progress = progress if row["error"] else progress._noting_cut(row, row["line"])
        batch.finish()
    note.unlink()
    if record["status"] != "completed":
        cause = f": {record['errors']['data'][0]['message']}" if record["errors"] else ""
        raise SetupError(f"the batch ended as {record['status']} after {progress.answered} answers{cause}")
    return Result(progress, record.get("stats", {}))


def batch_note(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.name}.batch")


def _write_uploadable(batch: Batch, remote: Remote, target: BinaryIO) -> str:
    """The input with local media replaced by uploads, and each line under its own number. Returns its hash."""
    reader, hasher, written = MediaReader(ALLOW_ALL, batch.input_path.absolute().parent).for_job(), blake3(), 0
    file_ids: LRUCache[str, str] = LRUCache(1 << 18)  # of the documents that were sent

    def uploaded(url: str) -> str:
        try:
            document, page = reader.locate(url)
        except RequestError:  # its line will fail on the server
            return Upload.read(url, reader).send(remote)
        if document not in file_ids:
            upload = Upload.read(url, reader)
            if not upload.fault:
                file_ids[document] = upload.file_id
            return upload.send(remote)
        return upload_url(file_ids[document], document if page else url, page)

    for number, raw in batch.raw_lines():
        line = parse_line(raw)
        local = [source for source in media_sources(line.body) if is_local(source["url"])]
        for source in local:
            if not UPLOAD_ID.fullmatch(source["url"].partition("#")[0]):
                source["url"] = uploaded(source["url"])
        if local:
            raw = json.dumps({"custom_id": line.custom_id, "url": line.url, "body": line.body}).encode()
        raw = b"\n" * (number - written - 1) + raw.removesuffix(b"\n") + b"\n"
        written = number
        hasher.update(raw)
        target.write(raw)
    return hasher.hexdigest()


def _reattach(note: Path, content: str, remote: Remote) -> Any:
    batch_id, _, noted_content = (note.read_text() if note.exists() else "").strip().partition(" ")
    with contextlib.suppress(NotFound):
        if noted_content == content:
            record = remote.call("GET", f"/v1/batches/{batch_id}")
            for file_id in filter(None, [record["output_file_id"], record["error_file_id"]]):
                remote.call("GET", f"/v1/files/{file_id}")  # it may have expired
            return record
    return None


def _follow(record: Any, total: int, remote: Remote, on_progress: OnProgress) -> tuple[Any, Progress]:
    started_s = time.monotonic()
    while True:
        record = remote.call("GET", f"/v1/batches/{record['id']}")
        counts, tiles = record["request_counts"], record.get("tiles", {"total": 0, "encoded": 0})
        seconds = time.monotonic() - started_s
        progress = Progress(total, counts["completed"], 0, counts["failed"], tiles["total"], tiles["encoded"], seconds)
        on_progress(progress)
        if record["status"] in ("completed", "failed", "cancelled"):
            return record, progress
        time.sleep(_POLL_S)
