"""The request that docling 2.155 sends from examples/docling_client.py, with the tiny model's name and context."""

from tests.support.samples import drawing, image, messages
from tests.support.tiny_model import CONTEXT

IMAGE_TOKEN = 258


def request(model):
    return {
        "messages": messages(image(drawing(1).convert("RGBA")), "Convert this page to docling."),
        "temperature": 0.0,
        "max_tokens": CONTEXT,  # docling asks for all of it, whatever the page takes
        "model": str(model),
        "skip_special_tokens": False,
        "stop": ["</doctag>", "<|end_of_text|>"],
    }


def test_doclings_request_is_answered_with_its_tags_and_all_that_docling_reads(server, tiny_model):
    # The tiny model knows no DocTags, so it is made to write a special token of its own.
    response = server.http.post("/v1/chat/completions", json=request(tiny_model) | {"logit_bias": {IMAGE_TOKEN: 100}})
    answer = response.raise_for_status().json()
    [choice] = answer["choices"]
    assert (choice["index"], choice["finish_reason"], choice["message"]["role"]) == (0, "length", "assistant")
    assert choice["message"]["content"] == "<image>" * (CONTEXT - answer["usage"]["prompt_tokens"])
    assert isinstance(answer["id"], str) and isinstance(answer["created"], int)
    assert answer["usage"]["total_tokens"] == CONTEXT
