"""What documents need of a server: `convert --server`, and tags in a stream."""

import pytest
from typer.testing import CliRunner

from prefill_pool.cli.main import app
from prefill_pool.data.sources import find
from tests.support.samples import chat, drawing


@pytest.mark.parametrize("small_job_pictures", [50, 0])
def test_a_server_gives_the_file_of_a_run_here_and_keeps_other_pages(
    server, tiny_model, tmp_path, monkeypatch, small_job_pictures
):
    def convert(output, *flags):
        common = [tmp_path / "a.pdf", "-o", tmp_path / output, "--to", "doctags", "--max-tokens", 4]
        return CliRunner().invoke(app, ["convert", *map(str, [*common, *flags])]).output

    drawing(1).save(tmp_path / "a.pdf", save_all=True, append_images=[drawing(2), drawing(3)])
    convert("here", "--model", tiny_model, "--precision", "f32")
    monkeypatch.setattr(find, "_SMALL_JOB_PICTURES", small_job_pictures)
    assert "granite-docling-258M' is not served" in convert("there", *server.flags)
    assert "1 page read in" in convert("there", "--model", tiny_model, "--pages", 2, *server.flags)
    assert "2 pages read, 1 kept" in convert("there", "--model", tiny_model, *server.flags)
    assert (tmp_path / "there/a.pdf.doctags").read_text() == (tmp_path / "here/a.pdf.doctags").read_text()


def test_special_tokens_and_an_included_stop_come_through_a_stream(server):
    body = chat("Hi", max_tokens=9, model=server.openai.models.list().data[0].id, logit_bias={"258": 100})
    options = {"skip_special_tokens": False, "include_stop_str_in_output": True}
    chunks = server.openai.chat.completions.create(**body, stop="<image>" * 3, stream=True, extra_body=options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "<image>" * 3
