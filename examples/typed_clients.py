"""Each client library gets a typed answer about a picture from the server at OPENAI_BASE_URL, with its defaults."""

import base64
import sys
from pathlib import Path
from typing import Literal

import instructor
import openai
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent


class Shape(BaseModel):
    colour: Literal["red", "green", "blue"]


client, picture, question = openai.OpenAI(), Path(sys.argv[1]).read_bytes(), "What colour is the shape?"
model, url = client.models.list().data[0].id, f"data:image/png;base64,{base64.b64encode(picture).decode()}"
chat = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]}
]
turn = [
    {"role": "user", "content": [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": question}]}
]
form = {"format": {"type": "json_schema", "name": "shape", "schema": Shape.model_json_schema()}}


def streamed():
    with client.responses.stream(model=model, input=turn, text_format=Shape) as stream:
        return stream.get_final_response().output_parsed


def created():
    return Shape.model_validate_json(client.responses.create(model=model, input=turn, text=form).output_text)


langchain = ChatOpenAI(model=model)
answers = {
    "responses.create": created,
    "responses.parse": lambda: client.responses.parse(model=model, input=turn, text_format=Shape).output_parsed,
    "responses.stream": streamed,
    "instructor": lambda: instructor.from_openai(client).create(model=model, messages=chat, response_model=Shape),
    "Pydantic AI": lambda: (
        Agent(f"openai:{model}", output_type=Shape)
        .run_sync([BinaryContent(picture, media_type="image/png"), question])
        .output
    ),
    "LangChain's tool calling": lambda: langchain.with_structured_output(Shape, method="function_calling").invoke(chat),
    "LangChain's default": lambda: langchain.with_structured_output(Shape).invoke(chat),
}
for name, answer in answers.items():
    print(f"{name}: {answer().colour}", flush=True)
