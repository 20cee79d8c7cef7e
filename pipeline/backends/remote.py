"""Talks to a server: one request at a time, or as a batch, which goes on there whatever becomes of this process."""

import contextlib
import json
import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import httpx

from ...configs.errors import RequestError, SetupError
from ...configs.files import replacing
from ...storage.retries import attempts
from ...storage.scratch import scratch_database, scratch_errors
from ..batch_file import parse_line, raw_lines
from ..bodies import CHAT_URL
from ..requests import Request
from ..responses import Json

_ANSWER_TIMEOUT_S = 3600  # An answer may wait behind many others on a slow machine.
_FIRST_PAUSE_S, _BUSY_PATIENCE_S = 0.1, 300  # while the server's queue is full
_NOT_THE_REQUESTS_FAULT = (401, 403, 404, 429, 503)
_POLL_S = 0.5


class NotFound(SetupError):
    pass


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        api_key = api_key or os.environ.get("PREFILL_POOL_API_KEY")
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        with self._explaining():
            headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
            self._client = httpx.Client(base_url=self.url, headers=headers, timeout=300)

    def close(self) -> None:
        self._client.close()

    def call(self, method: str, path: str, **options: Any) -> Any:
        with self._explaining():
            return _checked(self._client.request(method, path, **options)).json()

    def answer(self, path: str, body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
        """The response, and what it adds to the stats. Raises `RequestError` if only this request has failed."""
        with self._explaining():
            for _ in attempts(_FIRST_PAUSE_S, _BUSY_PATIENCE_S):
                response = self._client.post(path, json=body, timeout=_ANSWER_TIMEOUT_S)
                if response.status_code != 429:
                    break
            if response.is_error:
                with contextlib.suppress(ValueError, LookupError, TypeError):  # A proxy's error has another form.
                    error = response.json()["error"]
                    if response.status_code not in _NOT_THE_REQUESTS_FAULT or error["code"] == "cache_unavailable":
                        raise RequestError(error["message"], response.status_code, error["code"])
            return _checked(response).json(), json.loads(response.headers.get("Prefill-Pool-Counts", "{}"))

    def upload(self, file: BinaryIO, name: str, purpose: str) -> str:
        return str(self.call("POST", "/v1/files", files={"file": (name, file)}, data={"purpose": purpose})["id"])

    def download(self, file_id: str, target: BinaryIO) -> None:
        with self._explaining(), self._client.stream("GET", f"/v1/files/{file_id}/content") as response:
            target.writelines(_checked(response).iter_bytes())

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise SetupError(f"no proper answer from {self.url}: {error}") from None


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = response.reason_phrase
    kind = NotFound if response.status_code == 404 else SetupError
    raise kind(f"the server answered {response.status_code}: {message}")


class ServerBatch:
    """`add` is for any thread."""

    def __init__(self, remote: Remote) -> None:
        self._remote, self._lock, self._size = remote, threading.Lock(), 0
        self._lines = scratch_database("CREATE TABLE lines (number INTEGER PRIMARY KEY, line TEXT, fields TEXT)")
        self.counts = Counter[str]()  # what it adds to the stats

    def close(self) -> None:
        self._lines.close()

    def add(self, request: Request, body: Any, fields: Json) -> None:
        """`fields` replace the server's in the reply, since they name the media as this machine does."""
        sent_id = request.id if request.delivery == "verbatim" else str(request.number)  # Rows may share an id.
        line = json.dumps({"custom_id": sent_id, "url": request.route, "body": body})
        is_uploaded = body != request.body
        own = {name: value for name, value in fields.items() if value or (name == "file_status" and is_uploaded)}
        with self._lock, scratch_errors("the batch"):
            entry = request.number, line, json.dumps(own | {"custom_id": request.id})
            self._lines.execute("INSERT INTO lines VALUES (?, ?, ?)", entry)
            self._size += 1

    def replies(self, note: Path | None, on_wait: Callable[[Json], object]) -> Iterator[Json]:
        """Sends the batch, unless `note` names one that has all these lines, and waits for its end."""
        if not self._size:
            return
        batch = next(filter(None, map(self._earlier, _noted(note))), None) or self._create(note)
        while True:
            on_wait(batch := self._remote.call("GET", f"/v1/batches/{batch['id']}"))
            if batch["status"] in ("completed", "failed", "cancelled"):
                break
            time.sleep(_POLL_S)
        for file_id in _result_files(batch):
            for reply in (json.loads(raw) for _, raw in self._download(file_id)):
                for (fields,) in self._lines.execute("SELECT fields FROM lines WHERE number = ?", (reply["line"],)):
                    own = json.loads(fields)
                    yield reply | ({"custom_id": own["custom_id"]} if "model_fingerprint" not in reply else own)
        self.counts.update(batch.get("counts"))
        _write_note(note, [batch_id for batch_id in _noted(note) if batch_id != batch["id"]])
        if batch["status"] != "completed":
            cause = f": {batch['errors']['data'][0]['message']}" if batch["errors"] else ""
            answers = batch["request_counts"]["completed"]
            raise SetupError(f"the batch ended as {batch['status']} after {answers} answers{cause}")

    def _create(self, note: Path | None) -> Any:
        name, written = note.stem if note else "requests.jsonl", 0
        with tempfile.TemporaryFile() as file:
            for number, line in self._lines.execute("SELECT number, line FROM lines ORDER BY number"):
                file.write(b"\n" * (number - written - 1) + line.encode() + b"\n")  # Each keeps its number.
                written = number
            file.seek(0)
            fields = {"input_file_id": self._remote.upload(file, name, "batch"), "endpoint": CHAT_URL}
        batch = self._remote.call("POST", "/v1/batches", json=fields | {"metadata": {"name": name}})
        _write_note(note, [batch["id"], *_noted(note)])
        return batch

    def _earlier(self, batch_id: str) -> Any:
        """That batch, if its files have not expired and it asks all that this one does."""
        with contextlib.suppress(NotFound):
            batch, shared = self._remote.call("GET", f"/v1/batches/{batch_id}"), 0
            for file_id in _result_files(batch):
                self._remote.call("GET", f"/v1/files/{file_id}")
            for number, raw in self._download(batch["input_file_id"]):
                for (line,) in self._lines.execute("SELECT line FROM lines WHERE number = ?", (number,)):
                    shared += _asked(raw) == _asked(line.encode())
            return batch if shared == self._size else None
        return None

    def _download(self, file_id: str) -> Iterator[tuple[int, bytes]]:
        with tempfile.TemporaryFile() as file:
            self._remote.download(file_id, file)
            file.seek(0)
            yield from ((number, raw) for number, _, raw in raw_lines(file))


def _asked(raw: bytes) -> str:
    request = parse_line(raw)
    return json.dumps([request.route, request.body])


def _result_files(batch: Json) -> list[str]:
    return list(filter(None, [batch["output_file_id"], batch["error_file_id"]]))


def _noted(note: Path | None) -> list[str]:
    """A job in rounds may have several batches there, so that going through one round again leaves the next alone."""
    return [line.split()[0] for line in note.read_text().splitlines() if line.strip()] if note and note.exists() else []


def _write_note(note: Path | None, batch_ids: list[str]) -> None:
    if note and batch_ids:
        with replacing(note) as draft:
            draft.write_text("".join(f"{batch_id}\n" for batch_id in batch_ids))
    elif note:
        note.unlink(missing_ok=True)
