"""Turns today's saved replies into what an earlier release would have saved, for cases that no sample has."""

import json

from blake3 import blake3

from prefill_pool.cache.schema.keys import canonical, digest
from tests.support.jobs import pictured
from tests.support.samples import read_rows

FIRST_FIELDS = ["id", "custom_id", "response", "error", "line", "fingerprint"]


def rewrite(path, fields_of, target=None):
    replies = [{name: reply[name] for name in FIRST_FIELDS} | fields_of(reply) for reply in read_rows(path)]
    path.unlink()
    (target or path).write_text("".join(f"{json.dumps(reply)}\n" for reply in replies))


def as_first_release(output):
    rewrite(output, lambda _: {})


def as_second_release(output, batch, pipeline):
    lines = {line["custom_id"]: line for line in read_rows(batch)}

    def fields_of(reply):
        line = lines[reply["custom_id"]]
        return {"line_fingerprint": pipeline.released_line_fingerprint(line["url"], line["body"], pipeline.precision)}

    rewrite(output, fields_of)


def as_second_release_on_a_server(folder, photos, question, system_fingerprint):
    """`folder` is the hidden one of a job about `photos`, at the server's own detail."""

    def fingerprint(url):
        return digest("chat on a server", system_fingerprint, canonical(question.body(pictured(url), "auto")))

    def fields_of(reply):
        name = json.loads(reply["custom_id"])[0]
        by_content = fingerprint(f"file-{blake3((photos / name).read_bytes()).hexdigest()}")
        return {} if reply["error"] else {"fingerprint": by_content, "line_fingerprint": fingerprint(name)}

    rewrite(folder / "rows.jsonl", fields_of, folder / "server-chat-rows.jsonl")
