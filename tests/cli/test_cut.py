from typer.testing import CliRunner

from prefill_pool.cli.main import app
from tests.support.samples import chat, choose, messages, read_bodies, words, write_batch


def test_the_summary_counts_answers_cut_at_their_limit_whether_new_or_kept(tmp_path, tiny_model):
    whole = [chat("Hi", max_tokens=0), choose("Hi", choices=["a", "b"]), {"messages": messages("Hi")}]
    batch, output = write_batch(tmp_path / "in.jsonl", [*whole, chat("Hi", max_tokens=9), chat("Ho")]), tmp_path / "out"
    for _ in range(2):
        arguments = ["run", batch, "-o", output, "--model", tiny_model, "--in-process"]
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert [words(body)[0][1] for body in read_bodies(output)[3:]] == ["length", "length"]
        assert "2 answers were cut at the token limit (max_tokens), or in a loop. The first: line 4\n" in result.stderr
