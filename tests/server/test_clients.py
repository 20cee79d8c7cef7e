"""The Responses API, tool calls and PDFs, each against the plain chat that it stands for."""

import base64
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from prefill_pool.api import Pool
from prefill_pool.configs.errors import RequestError
from prefill_pool.pipeline.bodies import CHAT_URL, parse_body
from tests.support.documents import numbered_pdf
from tests.support.processes import cli
from tests.support.samples import chat, drawing, image, read_rows
from tests.support.tiny_model import TEMPLATE

PICTURE = {"type": "input_image", "image_url": image(1)["image_url"]["url"], "detail": "low"}
INPUT = [{"role": "user", "content": [PICTURE, {"type": "input_text", "text": "What?"}]}]
CHAT = chat(image(1, detail="low"), "What?", max_tokens=60)
HERMES = "{% if tools %}{{ tools | tojson }} <tool_call>{% endif %}"
HERMES += "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.arguments }}{% endfor %}"


class Disc(BaseModel, extra="forbid"):
    colour: Literal["Red", "Green"]


class Box(BaseModel, extra="forbid"):
    disc: Disc


def tool(model):
    return {"type": "function", "function": {"name": model.__name__, "parameters": model.model_json_schema()}}


def text_of(response):
    return response["choices"][0]["message"]["content"]


@pytest.fixture
def client(server):
    return server.openai


def test_a_response_is_its_chat_whether_plain_or_streamed(client, alone):
    system = {"role": "system", "content": "Be brief."}
    [wanted] = alone(CHAT | {"messages": [system, *CHAT["messages"]], "max_tokens": 9})
    asked = {
        "model": client.models.list().data[0].id,
        "input": INPUT,
        "instructions": "Be brief.",
        "max_output_tokens": 9,
    }
    plain = client.responses.create(**asked)
    with client.responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert plain.output_text == "".join(deltas) == text_of(wanted)
    assert (plain.usage.input_tokens, plain.status) == (wanted["usage"]["prompt_tokens"], "incomplete")
    again = client.responses.create(
        input=[*INPUT, *plain.output, {"role": "user", "content": "Why?"}], max_output_tokens=1
    )
    assert again.usage.input_tokens > plain.usage.input_tokens - len("Be brief.")


def test_a_response_is_typed_by_a_format_or_a_tool(client):
    asked = {"model": client.models.list().data[0].id, "input": INPUT}
    parsed = client.responses.parse(**asked, text_format=Disc).output_parsed
    with client.responses.stream(
        **asked, tools=[openai.pydantic_function_tool(Disc)], tool_choice="required"
    ) as stream:
        [call] = stream.get_final_response().output
    assert isinstance(parsed, Disc) and (call.name, call.parsed_arguments) == ("Disc", parsed)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noted"}
    assert client.responses.create(input=[*INPUT, call, result], max_output_tokens=1).usage.output_tokens == 1


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"previous_response_id": "resp_1"}, "stores no conversations"),
        ({"conversation": "conv_1"}, "stores no conversations"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores no conversations"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"type": "function", "name": "a"}]}, "cannot choose to call one"),
        ({"truncation": "auto"}, "truncation"),
    ],
)
def test_what_a_response_cannot_honour_is_refused(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.responses.create(**{"input": "Hi"} | fields)


def test_a_demanded_call_is_the_answer_to_its_schema(client, alone):
    form = {"type": "json_schema", "json_schema": {"schema": Box.model_json_schema()}}
    [wanted], model = alone(CHAT | {"response_format": form}), client.models.list().data[0].id
    asked = CHAT | {"model": model, "tools": [tool(Disc), tool(Box)], "max_tokens": 99}
    named = {"type": "function", "function": {"name": "Box"}}
    [choice] = client.chat.completions.create(**asked, tool_choice=named).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", text_of(wanted).strip())
    *_, last = client.chat.completions.create(**asked, tool_choice="required", stream=True)
    [call] = last.choices[0].delta.tool_calls
    {"Disc": Disc, "Box": Box}[call.function.name].model_validate_json(call.function.arguments)
    [cut] = client.chat.completions.create(**asked | {"max_tokens": 2}, tool_choice=named).choices
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)


def test_a_template_with_tools_is_shown_them_and_its_calls_are_read(new_rig, tmp_path):
    (tmp_path / "t.jinja").write_text(HERMES + TEMPLATE)
    rig, body = new_rig(chat_template=tmp_path / "t.jinja"), chat("Hi", tools=[tool(Disc)])
    earlier = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "Disc", "arguments": "ARGS"}}],
    }
    body["messages"] += [earlier, {"role": "tool", "tool_call_id": "1", "content": "Noted"}]
    prompt = rig.model.tokenizer.decode(rig.prepare(body).tasks[0].prompt.token_ids)
    assert '"name": "Disc"' in prompt and "<tool_call>ARGS" in prompt

    def read(text):
        return parse_body(CHAT_URL, body).calling.choice({"message": {"content": text}, "finish_reason": "stop"}, "1")

    message = read('Here.\n<tool_call>\n{"name": "Disc", "arguments": {"colour": "Red"}}\n</tool_call>')["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == ("Here.", '{"colour": "Red"}')
    for text in ("No call.", '<tool_call>{"name": "Other", "arguments": {}}</tool_call>', "<tool_call>{</tool_call>"):
        assert read(text) == {"message": {"content": text}, "finish_reason": "stop"}


def test_a_pdf_is_its_pages(client, rig, alone, tmp_path):
    (tmp_path / "a.pdf").write_bytes(data := numbered_pdf(2))
    pages = (image(f"{tmp_path}/a.pdf#page={page}", detail="low") for page in (1, 2))
    [wanted], inline = alone(chat(*pages, "What?", max_tokens=3)), base64.b64encode(data).decode()
    upload = client.files.create(file=tmp_path / "a.pdf", purpose="user_data")
    for file in ({"file_data": f"data:application/pdf;base64,{inline}"}, {"file_data": inline}, {"file_id": upload.id}):
        body = chat({"type": "file", "file": file | {"filename": "a.pdf", "detail": "low"}}, "What?", max_tokens=3)
        assert client.chat.completions.create(**body, model=None).choices[0].message.content == text_of(wanted)
    with pytest.raises(RequestError, match=r"notes\.txt"):
        rig.prepare(chat({"type": "file", "file": {"filename": "notes.txt", "file_data": "aGk="}}))


def test_responses_in_a_batch_resume_and_follow_their_files(server, tiny_model, tmp_path):
    drawing(1).save(tmp_path / "a.png")
    (tmp_path / "a.pdf").write_bytes(numbered_pdf(1))
    parts = [{"type": "input_image", "image_url": "a.png"}, {"type": "input_file", "file_url": "a.pdf"}]
    bodies = [{"input": [{"role": "user", "content": [part]}], "max_output_tokens": 2} for part in parts]
    lines = [{"custom_id": f"{at}", "url": "/v1/responses", "body": body} for at, body in enumerate(bodies)]
    (batch := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert cli("submit", batch, "-o", tmp_path / "served.jsonl", *server.flags).returncode == 0
    output = tmp_path / "out.jsonl"
    with Pool(model=str(tiny_model), precision="f32", in_process=True) as pool:
        assert pool.run(batch, output).progress.cut == 2
        here, served = (
            [it["response"]["body"]["output"][0]["content"] for it in read_rows(path)]
            for path in (output, tmp_path / "served.jsonl")
        )
        (tmp_path / "a.pdf").write_bytes(numbered_pdf(2))
        progress = pool.run(batch, output).progress
    assert here == served and (progress.kept, progress.answered) == (1, 1)
