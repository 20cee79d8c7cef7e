"""The messages of a request, and their parts."""

from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ..configs.errors import RequestError
from ..models.layout import Kind
from ..storage.reader import is_upload
from .records import Label, Number, Record, Text, Whole
from .tools import ToolCall

MAX_FPS = 240
MAX_FRAMES = 768
MEDIA_FIELDS = ("image_url", "video_url", "file_url")
MAX_PARTS = 4096  # messages of a request, and parts of a message
MAX_LISTED = 1024  # biased tokens, stop tokens, tools or their calls

AskedDetail = Literal["auto", "low", "medium", "high", "original"]


class ImageUrl(Record):
    url: Text
    detail: AskedDetail = "auto"


class VideoOptions(Record):
    fps: Number | None = Field(default=None, ge=0.001, le=MAX_FPS)
    max_frames: Whole | None = Field(default=None, ge=1, le=MAX_FRAMES)


class VideoUrl(ImageUrl, VideoOptions):
    pass


def _wrap_bare_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ImagePart(Record):
    harmless = frozenset({"uuid", "prompt_cache_breakpoint"})  # A client's name for a file proves nothing about it.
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
    harmless = frozenset({"prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class File(Record):
    filename: Label | None = None
    file_data: Text | None = None
    file_id: Text | None = None
    detail: AskedDetail = "auto"

    @model_validator(mode="after")
    def _check_one_source(self) -> "File":
        if (self.file_data is None) == (self.file_id is None):
            raise ValueError("give either file_data or file_id")
        if self.file_id and not is_upload(self.file_id):
            raise ValueError("file_id must be the id of an upload")
        return self

    @property
    def url(self) -> str:
        """Some clients send bare base64."""
        data = self.file_data or ""
        return self.file_id or (data if data.startswith("data:") else f"data:;base64,{data}")


class FilePart(Record):
    """A PDF or TIFF. It becomes its pages before the prompt is made."""

    harmless = TextPart.harmless

    type: Literal["file"]
    file: File | None = None
    link: Annotated[ImageUrl | None, BeforeValidator(_wrap_bare_url)] = Field(None, alias="file_url")

    @model_validator(mode="after")
    def _check_one_source(self) -> "FilePart":
        if (self.file is None) == (self.link is None):
            raise ValueError("give either file or file_url")
        return self


def _wrap_plain_text(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Prediction(Record):
    type: Literal["content"]
    content: Annotated[list[TextPart], Field(max_length=MAX_PARTS, fail_fast=True), BeforeValidator(_wrap_plain_text)]


class Message(Record):
    harmless = frozenset({"prompt_cache_breakpoint", "parsed", "tool_call_id"})  # `parsed` is a client's copy.
    neutral: ClassVar = {"annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    parts: list[Annotated[TextPart | MediaPart | FilePart, Field(discriminator="type")]] = Field(
        alias="content", min_length=1, max_length=MAX_PARTS, fail_fast=True
    )
    name: Label | None = None
    reasoning_content: str | None = None  # of an earlier reply
    tool_calls: list[ToolCall] = Field([], max_length=MAX_LISTED, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_calls_alone(cls, fields: Any) -> Any:
        is_calls_alone = isinstance(fields, dict) and fields.get("tool_calls") and not fields.get("content")
        return fields | {"content": ""} if is_calls_alone else fields

    @field_validator("parts", mode="before")
    @classmethod
    def _wrap_content(cls, value: Any) -> Any:
        return _wrap_plain_text(value)

    @property
    def content(self) -> list[TextPart | MediaPart]:
        """Its parts, once any files among them have become their pages."""
        if self.has_files:
            raise RequestError("a file part is taken only in a chat")
        return cast(list[TextPart | MediaPart], self.parts)

    @property
    def has_files(self) -> bool:
        return any(isinstance(part, FilePart) for part in self.parts)


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_PARTS, fail_fast=True)]
