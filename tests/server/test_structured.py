"""Structured output, as the `openai` client asks for it."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.samples import chat, image


class Size(BaseModel):
    inches: int = Field(ge=1, le=99)


class Product(BaseModel):
    """Every field is bounded, since the tiny model would never end a string of its own accord."""

    category: Literal["shoe", "bag"]
    damaged: bool
    size: Size | None
    caption: str = Field(max_length=8)


def test_parse_gives_the_object_that_a_stream_gives(server):
    [model] = server.openai.models.list()
    body = chat(image(1), "What?", model=model.id, max_tokens=200, response_format=Product)
    product = server.openai.chat.completions.parse(**body).choices[0].message.parsed
    with server.openai.chat.completions.stream(**body) as stream:
        assert isinstance(product, Product) and stream.get_final_completion().choices[0].message.parsed == product
    with pytest.raises(openai.LengthFinishReasonError):
        server.openai.chat.completions.parse(**body | {"max_tokens": 2})
