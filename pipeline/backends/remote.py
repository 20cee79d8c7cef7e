"""Talks to a server."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import httpx

from ...configs.errors import RequestError, SetupError
from ...storage.retries import attempts

_ANSWER_TIMEOUT_S = 3600  # An answer may wait behind many others on a slow machine.
_FIRST_PAUSE_S, _BUSY_PATIENCE_S = 0.1, 300  # while the server's queue is full
_NOT_THE_REQUESTS_FAULT = (401, 403, 404, 429, 503)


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
    raise (NotFound if response.status_code == 404 else SetupError)(
        f"the server answered {response.status_code}: {message}"
    )
