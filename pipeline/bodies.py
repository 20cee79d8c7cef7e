"""OpenAI request bodies."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, JsonValue, PrivateAttr, ValidationError, field_validator, model_validator

from ..configs.errors import RequestError, describe
from .formats import Classification, ResponseFormat, StructuredOutputs
from .messages import MAX_LISTED, MediaPart, Messages, Prediction, VideoOptions
from .records import Flag, Label, Number, Record, Text, Whole
from .responses_api import ResponsesRequest, echo_of
from .tools import Calling, NamedChoice, Tool

CHAT_URL = "/v1/chat/completions"
RESPONSES_URL = "/v1/responses"
EMBEDDINGS_URL = "/v1/embeddings"
ENCODE_URL = "/v1/encode"
MAX_ANSWERS = 128
MAX_INPUTS = 2048
_MAX_TOOLS = 128  # that an answer chooses among
_MAX_PATTERN_TOKENS = 4096
_GUIDED_FIELDS = {"guided_choice": "choice", "guided_json": "json", "guided_regex": "regex"}  # vLLM's older names

TokenIds = Annotated[list[int], Field(min_length=1, fail_fast=True)]
Bias = Annotated[Number, Field(ge=-100, le=100)]


class Size(Record):
    longest_edge: int = Field(ge=1)


class ProcessorOptions(VideoOptions):
    do_image_splitting: bool | None = None
    size: Size | None = None
    min_pixels: Whole | None = Field(default=None, ge=1, le=1 << 30)
    max_pixels: Whole | None = Field(default=None, ge=1, le=1 << 30)


class RepetitionDetection(Record):
    """vLLM's, with `doctags` added."""

    max_pattern_size: Whole = Field(default=0, ge=0, le=_MAX_PATTERN_TOKENS)  # 0 turns it off
    min_pattern_size: Whole = Field(default=0, ge=0)
    min_count: Whole = Field(default=0, ge=0, le=1 << 20)
    doctags: Flag = False

    @model_validator(mode="after")
    def _check_sizes(self) -> "RepetitionDetection":
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size is more than max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("max_pattern_size needs a min_count of at least 2")
        if not self.max_pattern_size and self.doctags:
            raise ValueError("doctags needs max_pattern_size and min_count")
        return self


class CommonBody(Record):
    harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "parallel_tool_calls"}
    )

    model: str | None = None
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    cache_salt: Label = ""
    return_token_ids: bool = False


class ChatBody(CommonBody):
    # A byte-level tokenizer never adds spaces.
    harmless = CommonBody.harmless - {"parallel_tool_calls"} | {"spaces_between_special_tokens"}
    neutral: ClassVar = {
        "stream": (False,),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "best_of": (1,),
        "length_penalty": (1,),
        "verbosity": ("medium",),
        "function_call": ("none",),
        **dict.fromkeys(["bad_words", "functions", "documents"], ([],)),
        **dict.fromkeys(["echo", "use_beam_search", "add_special_tokens"], (False,)),
    }

    messages: Messages
    add_generation_prompt: Flag | None = None
    continue_final_message: Flag = False
    chat_template_kwargs: dict[str, JsonValue] = Field({}, max_length=MAX_LISTED)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] = "none"  # Any other turns it on.
    include_reasoning: Flag = True
    tools: list[dict[str, JsonValue]] = Field([], max_length=MAX_LISTED)  # as a template gets them
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: Flag = True
    _calling: Calling | None = PrivateAttr(None)
    _echo: dict[str, Any] | None = PrivateAttr(None)

    n: Whole = Field(1, ge=1, le=MAX_ANSWERS)
    max_tokens: Whole | None = Field(None, ge=0)
    max_completion_tokens: Whole | None = Field(None, ge=0)
    min_tokens: Whole = Field(0, ge=0)
    stop: list[Annotated[Label, Field(min_length=1)]] = Field([], max_length=16)
    stop_token_ids: list[int] = Field([], max_length=MAX_LISTED)
    include_stop_str_in_output: Flag = False
    ignore_eos: Flag = False
    repetition_detection: RepetitionDetection = RepetitionDetection()
    skip_special_tokens: Flag = True
    logprobs: bool = False
    top_logprobs: Whole = Field(0, ge=0, le=20)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prediction: Prediction | None = None

    seed: Whole | None = None
    temperature: Number = Field(0.0, ge=0, le=2)
    top_p: Number = Field(1.0, ge=0, le=1)
    top_k: Whole = Field(0, ge=-1)  # vLLM says "all" with -1 too
    min_p: Number = Field(0.0, ge=0, le=1)
    frequency_penalty: Number = Field(0.0, ge=-2, le=2)
    presence_penalty: Number = Field(0.0, ge=-2, le=2)
    repetition_penalty: Number = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[Whole, Bias] = Field({}, max_length=MAX_LISTED)

    @model_validator(mode="before")
    @classmethod
    def _read_guided_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("structured_outputs"):
            return fields
        guided = {new: fields[old] for old, new in _GUIDED_FIELDS.items() if fields.get(old) is not None}
        return fields | dict.fromkeys(_GUIDED_FIELDS) | {"structured_outputs": guided} if guided else fields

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
        if self.token_limit is not None and self.min_tokens > self.token_limit:
            raise ValueError("min_tokens is more than max_tokens")
        if self.response_format and self.structured_outputs:
            raise ValueError("give either response_format or structured_outputs")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("give either continue_final_message or add_generation_prompt")
        if self.tool_choice != "none" and (self.tools or self.tool_choice != "auto"):
            self._calling = self._read_tools()
        endings = ("stop", "stop_token_ids", "min_tokens", "ignore_eos", "repetition_detection")
        if self.form:
            self._refuse(endings, "a schema or regex, which decides where the answer ends")
        if self.choices:
            others = ("logprobs", "temperature", "n", "logit_bias", "continue_final_message")
            penalties = ("frequency_penalty", "presence_penalty", "repetition_penalty")
            self._refuse(endings + others + penalties, "structured_outputs.choice, which scores every choice")
            if not self.asks_for_reply:
                raise ValueError("structured_outputs.choice needs add_generation_prompt")
        return self

    def _read_tools(self) -> Calling:
        try:
            functions = [Tool.model_validate(tool).function for tool in self.tools]
        except ValidationError as error:
            raise ValueError(f"tools: {describe(error)}") from None
        if isinstance(self.tool_choice, NamedChoice):
            functions = [it for it in functions if it.name == self.tool_choice.function.name]
        if not functions or len(functions) > _MAX_TOOLS:
            raise ValueError(f"tool_choice must leave 1 to {_MAX_TOOLS} of the tools")
        if self.response_format or self.structured_outputs:
            raise ValueError('tools go with response_format or structured_outputs only under tool_choice: "none"')
        return Calling(tuple(functions), self.tool_choice != "auto", self.parallel_tool_calls)

    def _refuse(self, names: tuple[str, ...], cause: str) -> None:
        for name in names:
            if getattr(self, name) != ChatBody.model_fields[name].default:
                raise ValueError(f"{name} is not supported with {cause}")

    @property
    def choices(self) -> list[str] | None:
        if self.classification:
            return self.classification.choices
        return self.structured_outputs.choice if self.structured_outputs else None

    @property
    def classification(self) -> Classification | None:
        return self.structured_outputs.classify if self.structured_outputs else None

    @property
    def calling(self) -> Calling | None:
        return self._calling

    @property
    def echo(self) -> dict[str, Any] | None:
        """What its response repeats, if it came as a request to the Responses API."""
        return self._echo

    @property
    def form(self) -> ResponseFormat | StructuredOutputs | Calling | None:
        """What a generated answer must keep to."""
        if self._calling and self._calling.is_demanded:
            return self._calling
        return None if self.choices else self.response_format or self.structured_outputs

    @property
    def asks_for_reply(self) -> bool:
        return not self.continue_final_message and self.add_generation_prompt is not False

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class EmbeddingsBody(CommonBody):
    neutral: ClassVar = {"add_generation_prompt": (False,)}

    messages: Messages | None = None
    input: list[Text | TokenIds | MediaPart] | None = Field(None, min_length=1, max_length=MAX_INPUTS)
    encoding_format: Literal["float", "base64"] = "float"
    own_token_ids: Flag = False  # The client's word that the ids in `input` are of this model's tokenizer.

    @field_validator("input", mode="before")
    @classmethod
    def _wrap_one_input(cls, value: Any) -> Any:
        is_token_list = isinstance(value, list) and value and isinstance(value[0], int)
        return [value] if isinstance(value, str | dict) or is_token_list else value

    @model_validator(mode="after")
    def _check_one_source(self) -> "EmbeddingsBody":
        if (self.messages is None) == (self.input is None):
            raise ValueError("give either messages or input")
        if not self.own_token_ids and any(isinstance(given, list) for given in self.input or ()):
            raise ValueError(
                "input has token ids, which mean other words to this model than to OpenAI's. Send text (in LangChain, "
                "set check_embedding_ctx_length=False), or add own_token_ids: true if they are this model's"
            )
        return self


class EncodeBody(CommonBody):
    input: list[Annotated[MediaPart, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_INPUTS, fail_fast=True
    )
    return_embeddings: Flag = True
    return_token_ids: Literal[False] = False

    @field_validator("input", mode="before")
    @classmethod
    def _wrap_one_input(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value


Body = ChatBody | EmbeddingsBody | EncodeBody


def _of_responses(request: Any) -> ChatBody:
    body = ChatBody.model_validate(ResponsesRequest.model_validate(request).as_chat())
    body._echo = echo_of(request)
    return body


BODIES: dict[str, Callable[[Any], Body]] = {
    CHAT_URL: ChatBody.model_validate,
    RESPONSES_URL: _of_responses,
    EMBEDDINGS_URL: EmbeddingsBody.model_validate,
    ENCODE_URL: EncodeBody.model_validate,
}


def unchecked_contents(body: Any) -> list[Any]:
    """The texts or lists of parts in a body that is not validated yet. It raises where the body has another shape."""
    if "messages" in body:
        return [message.get("content") or "" for message in body["messages"]]
    items = [given] if isinstance(given := body["input"], dict) else given
    turns = [it.get("content") or it.get("output") for it in items if isinstance(it, dict)]  # of the Responses API
    return list(filter(None, turns)) or [items]


def without_prediction(body: Any) -> Any:
    """A body that is not validated yet, as it enters a fingerprint. A prediction changes no answer."""
    return {name: value for name, value in body.items() if name != "prediction"} if isinstance(body, dict) else body


def parse_body(url: str, body: object) -> Body:
    if url not in BODIES:
        raise RequestError(f"url {url[:200]!r} is not supported: use {' or '.join(BODIES)}", 404, "unknown_url")
    try:
        return BODIES[url](body)
    except ValidationError as error:
        raise RequestError(f"body: {describe(error)[:1000]}") from None
    except ValueError as error:
        raise RequestError(f"body: {error}") from None
