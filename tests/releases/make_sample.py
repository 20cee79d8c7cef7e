"""Has a release store one of everything that it can store: `python -m tests.releases.make_sample COMMAND NAME`."""

import argparse
import contextlib
import json
import os
import shutil
import socket
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from tests.releases.inputs import (
    AGREEING,
    CONVERTING,
    MODELS,
    OTHER_MODELS,
    TO_BUCKET,
    WIDE,
    model_digest,
    write_inputs,
)
from tests.releases.redis_dump import dump_redis
from tests.support.mock_s3 import MockS3
from tests.support.processes import RedisServer, free_port, wait_for
from tests.support.s3 import has_only_loopback

HERE = Path(__file__).parent
_POOL = ["--config", "settings.toml", "--workers", "1"]


class Release:
    """A release's command, which works in the sample's folder and is given only relative paths."""

    def __init__(self, command, scratch):
        self.command, self.folder, self.hub = command, scratch / "sample", scratch / "hub"
        self.folder.mkdir()
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFILL_POOL_")}
        self._environment |= {"HF_HUB_CACHE": str(self.hub), "HF_HUB_OFFLINE": "1"}
        self._environment |= {"XDG_CACHE_HOME": str(scratch / "user-cache")}

    def start(self, *arguments, program=None, **environment):
        command = [program or self.command, *map(str, arguments)]
        return psutil.Popen(command, cwd=self.folder, env=self._environment | environment)

    def call(self, *arguments, status=0, **options):
        assert self.start(*arguments, **options).wait(600) == status, arguments


def store_models(release):
    """As if downloaded, since a cache's labels would hold the absolute path of a model's folder."""
    digests, commit = {}, "0" * 40
    for name, write in MODELS.items():
        repository = release.hub / f"models--sample--{name}"
        digests[name] = model_digest(write(repository / "snapshots" / commit))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    (release.folder / "models.json").write_text(json.dumps(digests, indent=1) + "\n")


def store_output_and_caches(release):
    with RedisServer() as redis:
        caches = ["--cache-dir", "cache", "--redis", redis.url]
        release.call("run", "batch.jsonl", "-o", "half.jsonl", "--model", "sample/tiny", *_POOL, *caches, status=1)
        dump_redis(redis.client, release.folder / "redis.safetensors")
    # A killed run leaves its rows in the order that they came in, and perhaps part of one more.
    *rows, torn, _ = (release.folder / "half.jsonl").read_bytes().splitlines(keepends=True)
    (release.folder / "half.jsonl").write_bytes(b"".join(reversed(rows)) + torn[: len(torn) // 2])
    flags = ["--model", "sample/tiny", "--config", "settings.toml", "--cache-dir", "cache"]
    release.call("cache", "export", "pictures/a.png", "-o", "export.safetensors", *flags)
    release.call("cache", "export", "pictures/a.png", "-o", "shards", *flags)
    release.call("cache", "warm", "pictures/a.png", *flags[:-1], "int8-cache", "--precision", "int8")
    release.call("run", "open-ended.jsonl", "-o", "open-ended-rows.jsonl", *flags[:-2], "--in-process")


def store_table(release):
    flags = ["--questions", "questions.toml", "--limit", 3, "--model", "sample/tiny", *_POOL]
    release.call("ask", "pictures", "-o", "table.csv", *flags)
    for name in ("wide.csv", "wide.parquet"):
        release.call("ask", *WIDE, "-o", name, "--model", "sample/tiny")


def store_bucket_journal(release):
    """Of a run that never uploaded its output, since the store goes away with this function."""
    with pytest.MonkeyPatch.context() as patch, MockS3(patch) as store:
        state = str(release.folder / "user-state")
        release.call("run", *TO_BUCKET, "--model", "sample/tiny", XDG_STATE_HOME=state, **store.environment)


def store_agreement(release):
    (release.folder / "rows.csv").write_text("n,photo\n" + "".join(f"{n},pictures/a.png\n" for n in range(32)))
    release.call("ask", *AGREEING, "--model", "sample/tiny")


def store_conversion(release):
    release.call("convert", *CONVERTING, "--model", "sample/tiny", status=1)  # The tiny model writes no DocTags.


def store_server_state(release):
    """As a power cut would leave it and its client, in the middle of the second batch."""
    port, state = free_port(), release.hub.with_name("running-state")
    url = f"http://127.0.0.1:{port}"

    def is_healthy():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    def rows_so_far():
        return sum(rows.read_bytes().count(b"\n") for rows in state.glob("batches/*/rows.jsonl"))

    with contextlib.ExitStack() as stack:
        server = release.start("serve", "--port", port, "--state-dir", state, "--model", "sample/tiny", *_POOL)
        stack.callback(server.wait, 60)
        stack.callback(server.terminate)
        wait_for(is_healthy, timeout_s=300)
        release.call("submit", "finished.jsonl", "-o", "finished-rows.jsonl", "--server", url, status=1)
        client = release.start("submit", "unfinished.jsonl", "-o", "unfinished-rows.jsonl", "--server", url)
        stack.callback(client.kill)
        wait_for(rows_so_far, timeout_s=300)
        for process in [*server.children(recursive=True), server]:
            process.suspend()
            stack.callback(process.resume)
        assert 0 < rows_so_far() < 3, "the batch ended before it was caught: try again"
        shutil.copytree(state, release.folder / "state")


def store_other_families(release):
    for name in OTHER_MODELS:
        release.call("run", "with-video.jsonl", "-o", f"{name}.jsonl", "--model", f"sample/{name}", *_POOL)


def make_portable(release):
    """Where a release notes its sources' folder, it now names one that is gone, as after a user has moved them."""
    for path in filter(Path.is_file, release.folder.glob("**/.*/*")):
        path.write_bytes(path.read_bytes().replace(bytes(release.folder), b"/moved"))
    private = [str(release.folder.parent), str(release.command.parent), f"{Path.home()}/", f'"{socket.gethostname()}']
    for path in filter(Path.is_file, release.folder.rglob("*")):
        assert not (found := [text for text in private if text.encode() in path.read_bytes()]), f"{path} holds {found}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", type=Path, help="the release's prefill-pool, in a virtual environment of its own")
    parser.add_argument("name", help="of the new folder: the release's commit")
    args = parser.parse_args()
    if (HERE / args.name).exists():
        parser.error(f"{HERE / args.name} exists, and a sample is never made again")
    if not has_only_loopback():
        parser.error("it names a bucket, so run it in a network namespace that has only loopback")
    with tempfile.TemporaryDirectory() as scratch:
        release = Release(args.command.absolute(), Path(scratch))
        write_inputs(release.folder)
        store_models(release)
        release.call(HERE / "settings.py", program=release.command.with_name("python"))
        store_output_and_caches(release)
        store_server_state(release)
        store_table(release)
        store_bucket_journal(release)
        store_agreement(release)
        store_conversion(release)
        store_other_families(release)
        make_portable(release)
        shutil.copytree(release.folder, HERE / args.name)


if __name__ == "__main__":
    main()
