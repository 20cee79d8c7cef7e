"""OpenAI request bodies. A field that is not listed here is refused, so none can be silently ignored."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..configs.errors import RequestError, describe
from ..models.layout import Kind

CHAT_URL = "/v1/chat/completions"
EMBEDDINGS_URL = "/v1/embeddings"
MAX_CHOICES = 1000
MAX_INPUTS = 2048
MAX_FPS = 240
MAX_FRAMES = 768
MEDIA_FIELDS = ("image_url", "video_url")
MAX_PARTS = 4096  # messages of a request, and parts of a message
_MAX_FIELDS = 200
_MAX_LABEL_CHARACTERS = 4096

Text = Annotated[str, Field(min_length=1)]
Label = Annotated[str, Field(max_length=_MAX_LABEL_CHARACTERS)]
Whole = Annotated[int, Field(strict=False)]  # 10.0 and "10" too, as vLLM takes them and data frames write them
Number = Annotated[float, Field(strict=False, allow_inf_nan=False)]
TokenIds = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    # Fields that cannot change the answer, and fields that cannot as long as they have these values.
    harmless: ClassVar[frozenset[str]] = frozenset()
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("should be a JSON object")
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"has more than {_MAX_FIELDS} fields")
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.harmless and value not in cls.neutral.get(name, ())
        }


class ImageUrl(Record):
    url: Text
    detail: Literal["auto", "low", "high", "original"] = "auto"


class VideoOptions(Record):
    fps: Number | None = Field(default=None, ge=0.001, le=MAX_FPS)
    max_frames: Whole | None = Field(default=None, ge=1, le=MAX_FRAMES)


class VideoUrl(ImageUrl, VideoOptions):
    pass


def _wrap_bare_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ImagePart(Record):
    harmless = frozenset({"uuid"})  # a client's name for a file proves nothing about its content
    kind: ClassVar[Kind] = "image"

    type: Literal["image_url"]
    source: Annotated[ImageUrl, BeforeValidator(_wrap_bare_url)] = Field(alias="image_url")


class VideoPart(Record):
    harmless = ImagePart.harmless
    kind: ClassVar[Kind] = "video"

    type: Literal["video_url"]
    source: Annotated[VideoUrl, BeforeValidator(_wrap_bare_url)] = Field(alias="video_url")


MediaPart = ImagePart | VideoPart


class TextPart(Record):
    type: Literal["text"]
    text: str


class Message(Record):
    neutral: ClassVar = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | MediaPart, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_PARTS, fail_fast=True
    )
    name: Label | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _wrap_plain_text(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_PARTS, fail_fast=True)]


class Size(Record):
    longest_edge: int = Field(ge=1)


class ProcessorOptions(VideoOptions):
    do_image_splitting: bool | None = None
    size: Size | None = None
    min_pixels: Whole | None = Field(default=None, ge=1, le=1 << 30)
    max_pixels: Whole | None = Field(default=None, ge=1, le=1 << 30)


class StructuredOutputs(Record):
    choice: list[Text] = Field(min_length=1, max_length=MAX_CHOICES)


class CommonBody(Record):
    harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"}
        | {"prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"}
    )

    model: str | None = None
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    cache_salt: Label = ""
    return_token_ids: bool = False


class ChatBody(CommonBody):
    neutral: ClassVar = {
        "n": (1,),
        "stream": (False,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "top_k": (0, -1),
        "min_p": (0,),
        "logit_bias": ({},),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "add_generation_prompt": (True,),
        "best_of": (1,),
        "length_penalty": (1,),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "bad_words": ([],),
        "chat_template_kwargs": ({},),
        **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], (True,)),
        **dict.fromkeys(["echo", "ignore_eos", "use_beam_search", "add_special_tokens"], (False,)),
        **dict.fromkeys(["continue_final_message", "include_stop_str_in_output"], (False,)),
    }

    messages: Messages
    max_tokens: Whole | None = Field(None, ge=0)
    max_completion_tokens: Whole | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: Whole = Field(0, ge=0, le=20)
    stop: list[Annotated[Label, Field(min_length=1)]] = Field([], max_length=16)
    temperature: Number = Field(0.0, ge=0, le=2)
    top_p: Number = Field(1.0, ge=0, le=1)
    seed: Whole | None = None
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_guided_choice(cls, fields: Any) -> Any:
        """vLLM's older spelling."""
        if isinstance(fields, dict) and fields.get("guided_choice") and not fields.get("structured_outputs"):
            return fields | {"structured_outputs": {"choice": fields["guided_choice"]}, "guided_choice": None}
        return fields

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_combinations(self) -> "ChatBody":
        if self.max_tokens not in (None, self.token_limit):
            raise ValueError("max_tokens and max_completion_tokens differ: give one")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if self.structured_outputs:
            for name in ("logprobs", "stop", "temperature"):
                if getattr(self, name):
                    raise ValueError(f"{name} is not supported with structured_outputs, which scores every choice")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class EmbeddingsBody(CommonBody):
    neutral: ClassVar = {"add_generation_prompt": (False,)}

    messages: Messages | None = None
    input: list[Text | TokenIds] | None = Field(None, min_length=1, max_length=MAX_INPUTS)
    encoding_format: Literal["float", "base64"] = "float"

    @field_validator("input", mode="before")
    @classmethod
    def _wrap_one_input(cls, value: Any) -> Any:
        is_token_list = isinstance(value, list) and value and isinstance(value[0], int)
        return [value] if isinstance(value, str) or is_token_list else value

    @model_validator(mode="after")
    def _check_one_source(self) -> "EmbeddingsBody":
        if (self.messages is None) == (self.input is None):
            raise ValueError("give either messages or input")
        return self


Body = ChatBody | EmbeddingsBody


def parse_body(url: str, body: object) -> Body:
    if url not in (CHAT_URL, EMBEDDINGS_URL):
        raise RequestError(
            f"url {url[:200]!r} is not supported: use {CHAT_URL} or {EMBEDDINGS_URL}", 404, "unknown_url"
        )
    try:
        return ChatBody.model_validate(body) if url == CHAT_URL else EmbeddingsBody.model_validate(body)
    except ValidationError as error:
        raise RequestError(f"body: {describe(error)[:1000]}") from None
