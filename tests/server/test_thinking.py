"""What Qwen3.5's template brings: thinking, calls that are written as tags, and one system message."""

import json

import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.pipeline.bodies import CHAT_URL, parse_body
from tests.support.random_qwen3_5 import TEMPLATE, THINKING_END, write_qwen3_5
from tests.support.rig import Rig
from tests.support.samples import chat, choose, messages
from tests.support.server import ThreadServer

# The model ends its thinking within some tokens, and never its answer.
DRAWN = {"temperature": 1, "seed": 3, "logit_bias": {str(THINKING_END): 5, "256": -100, "258": -100}}
ASKED = {"messages": messages("Why?"), "max_tokens": 40, **DRAWN}
ARGUMENTS = {"name": {"type": "string"}, "count": {"type": "integer"}, "is_red": {"type": "boolean"}}
TOOL = {"type": "function", "function": {"name": "note", "parameters": {"type": "object", "properties": ARGUMENTS}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_qwen3_5(tmp_path_factory.mktemp("qwen3.5"))


@pytest.fixture(scope="module")
def qwen(model):
    return Rig(model, kv_cache_bytes="32MB")


def prompt_of(rig, body):
    return rig.model.tokenizer.decode(rig.prepare(body).tasks[0].prompt.token_ids, False)


def message_of(rig, body):
    return rig.answer(body)["choices"][0]["message"]


def test_it_thinks_only_when_asked(qwen):
    assert prompt_of(qwen, ASKED).endswith("<think>\n\n</think>\n\n")
    assert "reasoning_content" not in message_of(qwen, ASKED)
    for switch in ({"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": True}}):
        assert prompt_of(qwen, ASKED | switch).endswith("assistant\n<think>\n")


def test_thinking_and_answer_are_the_two_sides_of_what_the_model_wrote(qwen, model, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE.replace("enable_thinking is false", "false"))
    written = message_of(Rig(model, kv_cache_bytes="32MB", chat_template=tmp_path / "t.jinja"), ASKED)["content"]
    thinking, _, answer = written.partition("</think>")
    response = qwen.answer(body := ASKED | {"reasoning_effort": "high"})
    message = response["choices"][0]["message"]
    assert thinking and answer and (message["reasoning_content"], message["content"]) == (thinking.strip(), answer)
    thought = response["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert message_of(qwen, body | {"include_reasoning": False}) == {"role": "assistant", "content": answer}
    [cut] = qwen.answer(body | {"max_tokens": thought})["choices"]
    assert (cut["message"], cut["finish_reason"]) == (message | {"content": ""}, "length")


def test_a_schema_binds_only_the_answer(qwen):
    body = ASKED | {"reasoning_effort": "low"}
    typed = message_of(qwen, body | {"guided_json": {"enum": ["cat", "dog"]}})
    assert typed["reasoning_content"] == message_of(qwen, body)["reasoning_content"]
    assert json.loads(typed["content"]) in ("cat", "dog")


def test_what_cannot_go_with_thinking_is_refused(qwen, rig):
    for body in (chat("Why?"), choose("Why?", choices=["a", "b"])):
        with pytest.raises(RequestError, match="thinking does not go with"):
            qwen.prepare(body | {"reasoning_effort": "low"})
    with pytest.raises(RequestError, match="fit reasoning_effort"):
        qwen.prepare(ASKED | {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}})
    with pytest.raises(RequestError, match="does not think"):
        rig.prepare(chat("Why?", reasoning_effort="low"))


def test_every_door_keeps_them_apart(qwen, model, tmp_path):
    wanted = message_of(qwen, ASKED | {"reasoning_effort": "low"})
    with ThreadServer(model, tmp_path / "state", kv_cache_bytes="32MB") as server:
        chunks = server.openai.chat.completions.create(**ASKED, model=None, reasoning_effort="low", stream=True)
        deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
        assert all("".join(it.get(name) or "" for it in deltas) == wanted[name] for name in wanted if name != "role")
        asked = {"model": str(model), "input": "Why?", "max_output_tokens": 40, "reasoning": {"effort": "low"}}
        plain = server.openai.responses.create(**asked, extra_body=DRAWN)
        with server.openai.responses.stream(**asked, extra_body=DRAWN) as stream:
            streamed = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert (plain.output[0].type, plain.output[0].content[0].text) == ("reasoning", wanted["reasoning_content"])
        assert plain.output_text == streamed == wanted["content"]
        again = [{"role": "user", "content": "Why?"}, *plain.output, {"role": "user", "content": "And?"}]
        assert server.openai.responses.create(input=again, max_output_tokens=1).usage.output_tokens == 1


def test_a_call_that_the_template_wrote_is_read_back(qwen):
    function = {"name": "note", "arguments": json.dumps({"name": "007", "count": 7, "is_red": True})}
    body = chat("Hi", tools=[TOOL])
    body["messages"] += [{"role": "assistant", "content": None, "tool_calls": [{"function": function}]}]
    written = prompt_of(qwen, body).rpartition("<tool_call>")[2].partition("<|im_end|>")[0]

    def read(text):
        return parse_body(CHAT_URL, body).calling.choice({"message": {"content": text}, "finish_reason": "stop"}, "1")

    assert "<parameter=count>\n7\n" in written
    assert read(f"<tool_call>{written}")["message"]["tool_calls"][0]["function"] == function
    for spoilt in (written.replace("note", "other"), written.replace("</parameter>", "", 3)):
        assert read(f"<tool_call>{spoilt}")["finish_reason"] == "stop"
    function["arguments"] = "no JSON"
    with pytest.raises(RequestError, match="must be a JSON object"):
        qwen.prepare(body)


def test_a_late_system_message_moves_to_the_start(qwen):
    system, talk = {"role": "system", "content": "Be brief."}, messages("Why?")
    assert prompt_of(qwen, {"messages": [*talk, system]}) == prompt_of(qwen, {"messages": [system, *talk]})
