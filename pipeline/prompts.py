"""From messages to a prompt: token ids, and the spans that its own items fill."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from ..configs.errors import RequestError
from ..configs.settings import Detail
from ..engine.tasks import FollowUp, Prompt, Span
from ..media.pages import Shown, text_layer
from ..models.family import Placeholder
from ..models.registry import Model
from ..storage.reader import MediaReader
from .bodies import ChatBody, CommonBody, EncodeBody
from .items import ItemReader, PlacedItem, hold_item, media_parts
from .messages import MediaPart, Message, TextPart
from .responses import checked_response_bytes
from .templates import ChatTemplate, History, keep_system_messages
from .tools import FUNCTION_TAG, OPENING

# Set after each character of users' text that could begin a special token, until the template's own special tokens
# have been found. A lone surrogate, so no valid text holds one.
_GUARD = "\ud800"
_END = "\ud801"  # Another, which shows where a message's text ends in what the template writes.
_FOLLOW_UP = "Is it{}?"  # The question that confirms a choice, whose spelling brings its own space.
_THINKING_SWITCH, _THINKING_END = "enable_thinking", "</think>"
_OWN_VARIABLES = ("messages", "add_generation_prompt", "tools")
_MAX_CHARACTERS_A_TOKEN = 128  # text past this cannot fit the context, and is refused without being tokenised
_MAX_PREDICTED_CHARACTERS = 1 << 18  # Each step searches them.


def _reply(text: str) -> dict[str, Any]:
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


class PromptBuilder:
    """Safe across threads."""

    def __init__(self, model: Model, template: ChatTemplate, detail: Detail) -> None:
        self.family, self._tokenizer, self._template = model.family, model.tokenizer, template
        self.items = ItemReader(model.family, detail)
        self._guards = {ord(token[0]): token[0] + _GUARD for token in self._tokenizer.special_ids}
        self._context_tokens, self._reads_pages = model.context_tokens, model.writes_doctags
        self._thinking_end = self._tokenizer.added_id(_THINKING_END)
        self._can_think = self._thinking_end is not None and _THINKING_SWITCH in template.text
        placeholders = (re.escape(placeholder.text) for placeholder in self.family.placeholders.values())
        self._placeholder_pattern = re.compile(f"({'|'.join(placeholders)})")

    def from_messages(
        self, messages: Sequence[Message], body: CommonBody, reader: MediaReader
    ) -> tuple[Prompt, dict[str, Shown]]:
        """The prompt, and by digest the very bytes that its digests were taken from."""
        pieces = self._pieces(messages, body)
        media: dict[str, Shown] = {}
        items: list[PlacedItem] = []
        for part in media_parts(messages):
            item, shown = self.items.read(part, body, reader)
            items.append(item)
            hold_item(media, item.digest, shown)
            self.check_fits(sum(item.layout.tiles * item.layout.tile_tokens for item in items), at_least=True)
        parts = (part for message in messages for part in message.content)
        leading = list(takewhile(lambda part: not isinstance(part, TextPart), parts))
        prompt, prediction = self._fill(pieces, items, body), self._prediction(body, media.values())
        return replace(prompt, spans_before_text=len(leading), prediction=prediction), media

    def from_parts(self, body: EncodeBody, reader: MediaReader) -> tuple[list[Prompt], dict[str, Shown]]:
        """For each item, a prompt of nothing but its tiles. The model's context sets them no limit."""
        prompts, media, tokens = list[Prompt](), dict[str, Shown](), 0
        for part in body.input:
            self._placeholder(part)  # refuses a kind that the model does not take
            (digest, name, tiling, layout, pages, checksum), shown = self.items.read(part, body, reader)
            hold_item(media, digest, shown)
            starts = tuple(tile * layout.tile_tokens for tile in range(layout.tiles))
            prompts.append(Prompt([], (Span(digest, name, tiling, layout, starts, pages, checksum),), body.cache_salt))
            tokens += prompts[-1].tile_tokens
            if len(body.input) > 1:  # This is before more is read. A lone item has no limit if it stays an array.
                checked_response_bytes(body, tokens, self.family)
        return prompts, media

    def from_items(self, messages: Sequence[Message], items: Sequence[PlacedItem], body: CommonBody) -> Prompt:
        """Reads no media: `items` stand for it."""
        return self._fill(self._pieces(messages, body), items, body)

    def from_input(self, given: str | list[int] | MediaPart, body: CommonBody) -> Prompt:
        if isinstance(given, MediaPart):
            raise RequestError("input: this model takes pictures in messages. For search, name the embedding model")
        if isinstance(given, str):
            return Prompt(self._encode(given), cache_salt=body.cache_salt)
        vocabulary = self.family.decoder.config.vocab_size
        if not all(0 <= token_id < vocabulary for token_id in given):
            raise RequestError(f"input: token ids go from 0 to {vocabulary - 1}")
        return Prompt(given, cache_salt=body.cache_salt)

    def choice_tokens(self, body: ChatBody, choices: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each choice as the template would write it in a reply, up to the end token."""
        history, variables = self._history(body.messages, body), self._variables(body)
        lead = self._render(history, True, variables)
        found: dict[tuple[int, ...], str] = {}
        for choice in choices:
            self.check_fits(len(choice) // _MAX_CHARACTERS_A_TOKEN, at_least=True)
            whole = self._render([*history, _reply(choice.translate(self._guards))], False, variables)
            if not whole.startswith(lead):
                raise RequestError(
                    "the chat template does not write a reply after its own prompt", code="template_error"
                )
            tokens = tuple(self._encode(self._tokenizer.special_pattern.split(whole[len(lead) :])[0]))
            if not tokens or tokens in found:
                fault = "is there twice" if tokens else "has no tokens"
                raise RequestError(f"structured_outputs.choice: {choice[:100]!r} {fault}")
            found[tokens] = choice
        return tuple(found)

    def follow_up(self, body: ChatBody) -> FollowUp:
        """What the template writes from the end of a reply, through a further question, up to its yes or no."""
        history, variables = self._history(body.messages, body), self._variables(body)
        question = {"role": "user", "content": [{"type": "text", "text": _FOLLOW_UP.format(_END)}]}
        pieces = self._render([*history, _reply(_END), question], True, variables).split(_END)
        if len(pieces) != 3:
            raise RequestError("the chat template does not write every message once", code="template_error")
        before, after = (self._tokenize(piece, iter(()))[0] for piece in pieces[1:])
        lead = self.reply_lead(body)
        yes, no = self._encode(f"{lead}Yes"), self._encode(f"{lead}No")
        shared = next(place for place, pair in enumerate(zip(yes, no, strict=False)) if pair[0] != pair[1])
        return FollowUp(tuple(before), (*after, *yes[:shared]), yes[shared], no[shared])

    def thinking_end(self, body: ChatBody) -> int | None:
        """The token that ends the model's thinking, if the request asks for any."""
        if not (self._can_think and body.asks_for_reply and self._variables(body)[_THINKING_SWITCH]):
            return None
        if body.choices or body.logprobs:
            raise RequestError(
                "thinking does not go with choices or logprobs, which are about the reply's first tokens"
            )
        return self._thinking_end

    def reply_lead(self, body: ChatBody) -> str:
        """The white space that the template puts between its prompt and a reply's text."""
        if not body.asks_for_reply:
            return ""
        history, variables = self._history(body.messages, body), self._variables(body)
        before_text = self._render([*history, _reply(_END)], False, variables).rpartition(_END)[0]
        lead = before_text.removeprefix(self._render(history, True, variables))
        lead = lead.rpartition(_THINKING_END)[2]
        return lead if lead.isspace() else ""

    def check_fits(self, prompt_tokens: int, extra_tokens: int = 0, at_least: bool = False) -> None:
        if prompt_tokens + extra_tokens > self._context_tokens:
            asked = f"{'at least ' * at_least}{prompt_tokens} tokens"
            asked += f" and its answer up to {extra_tokens}" * bool(extra_tokens)
            message = f"the prompt has {asked}, but the model's context holds {self._context_tokens}"
            raise RequestError(message, code="context_length_exceeded")

    def _prediction(self, body: CommonBody, media: Iterable[Shown]) -> str | None:
        """The request's own, or else the text layers of its pages, if the model is one that spells pages out."""
        if not isinstance(body, ChatBody) or body.choices:
            return None
        if body.prediction:
            return "".join(part.text for part in body.prediction.content)[:_MAX_PREDICTED_CHARACTERS] or None
        layers = [text for shown in media if self._reads_pages and (text := text_layer(shown.lease)) is not None]
        return " ".join(layers)[:_MAX_PREDICTED_CHARACTERS] if layers else None

    def _pieces(self, messages: Sequence[Message], body: CommonBody) -> list[str]:
        """The rendered text, with an item's placeholder at each odd place."""
        parts = media_parts(messages)
        if isinstance(body, ChatBody):
            text = self._chat_text(body)
        else:
            text = self._render(self._history(messages, body), False, {})
        pieces = self._placeholder_pattern.split(text)
        if pieces[1::2] != [self._placeholder(part).text for part in parts]:
            fault = f"placed {len(pieces) // 2} of {len(parts)} images and videos, or changed their order"
            raise RequestError(f"the chat template {fault}", code="template_error")
        return pieces

    def _chat_text(self, body: ChatBody) -> str:
        history, variables = self._history(body.messages, body), self._variables(body)
        if body.continue_final_message:
            if not isinstance(body.messages[-1].content[-1], TextPart):
                raise RequestError("continue_final_message: the final message must end with text")
            history[-1]["content"][-1]["text"] += _END
        text = self._render(history, body.asks_for_reply, variables)
        if body.calling and not body.calling.is_demanded and not self._has_tools:
            advice = 'give tool_choice: "required", or name the tool there'
            raise RequestError(f"tools: this model's chat template has none, so it cannot choose to call one: {advice}")
        if body.continue_final_message and _END not in text:
            raise RequestError("the chat template does not write the final message", code="template_error")
        return text.rpartition(_END)[0] if body.continue_final_message else text

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        if own := body.chat_template_kwargs.keys() & {*_OWN_VARIABLES, *self._tokenizer.named_tokens}:
            raise RequestError(f"chat_template_kwargs: {min(own)} cannot be set here")
        variables = body.chat_template_kwargs | ({"tools": body.tools} if body.tools else {})
        if self._can_think:  # Some templates would think by default.
            is_asked = variables.get(_THINKING_SWITCH, body.reasoning_effort != "none")
            if not isinstance(is_asked, bool) or (body.reasoning_effort != "none" and not is_asked):
                raise RequestError(
                    f"chat_template_kwargs: {_THINKING_SWITCH} must be true or false, and fit reasoning_effort"
                )
            variables[_THINKING_SWITCH] = is_asked
        elif body.reasoning_effort != "none":
            raise RequestError('reasoning_effort: this model does not think, so only "none" is supported')
        return {name: self._guarded(value) for name, value in variables.items()}

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._guarded(name): self._guarded(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [*map(self._guarded, value)]
        return value.translate(self._guards) if isinstance(value, str) else value

    def _fill(self, pieces: list[str], items: Sequence[PlacedItem], body: CommonBody) -> Prompt:
        pieces[1::2] = (item.layout.text for item in items)
        tile_sizes = (item.layout.tile_tokens for item in items for _ in range(item.layout.tiles))
        token_ids, tile_starts = self._tokenize("".join(pieces), tile_sizes)
        starts = iter(tile_starts)
        spans = (
            Span(digest, name, tiling, layout, tuple(islice(starts, layout.tiles)), pages, checksum)
            for digest, name, tiling, layout, pages, checksum in items
        )
        return Prompt(token_ids, tuple(spans), body.cache_salt)

    def _placeholder(self, part: MediaPart) -> Placeholder:
        if part.kind not in self.family.placeholders:
            raise RequestError(f"{part.type}: this model does not take {part.kind}; SmolVLM2 and Qwen-VL do")
        return self.family.placeholders[part.kind]

    def _history(self, messages: Sequence[Message], body: CommonBody) -> History:
        """The messages in a form of which the template drops no system message."""
        chat = body if isinstance(body, ChatBody) else None
        asks_for_reply, variables = (chat.asks_for_reply, self._variables(chat)) if chat else (False, {})
        return keep_system_messages(
            self._plain(messages),
            lambda history: self._render(history, asks_for_reply, variables),
            continues_last=bool(chat and chat.continue_final_message),
        )

    def _plain(self, messages: Sequence[Message]) -> History:
        """Messages as transformers hands them to a template."""

        def part(given: TextPart | MediaPart) -> dict[str, str]:
            if isinstance(given, TextPart):
                return {"type": "text", "text": given.text.translate(self._guards)}
            return self._placeholder(given).part

        def plain(message: Message) -> dict[str, Any]:
            """To a template without tools, a call is the assistant's text, and its result the user's."""
            role, content = "system" if message.role == "developer" else message.role, [*map(part, message.content)]
            fields: dict[str, Any] = {"name": message.name.translate(self._guards)} if message.name else {}
            if message.reasoning_content:
                fields["reasoning_content"] = self._guarded(message.reasoning_content)
            if message.tool_calls and self._has_tools:
                as_tags = FUNCTION_TAG in self._template.text
                fields["tool_calls"] = self._guarded([call.for_template(as_tags) for call in message.tool_calls])
            elif message.tool_calls:
                content = [it for it in content if it.get("text") != ""]
                content += ({"type": "text", "text": self._guarded(call.text)} for call in message.tool_calls)
            return {"role": "user" if role == "tool" and not self._has_tools else role, "content": content, **fields}

        texts = (given.text for message in messages for given in message.content if isinstance(given, TextPart))
        self.check_fits(sum(map(len, texts)) // _MAX_CHARACTERS_A_TOKEN, at_least=True)
        return list(map(plain, messages))

    @property
    def _has_tools(self) -> bool:
        return OPENING in self._template.text

    def _render(self, messages: History, ask_for_reply: bool, variables: dict[str, Any]) -> str:
        return self._template.render(
            messages=messages, add_generation_prompt=ask_for_reply, **self._tokenizer.named_tokens, **variables
        )

    def _tokenize(self, text: str, tile_sizes: Iterator[int]) -> tuple[list[int], list[int]]:
        """Token ids, and where each tile starts among them."""
        token_ids: list[int] = []
        tile_starts: list[int] = []
        for piece in filter(None, self._tokenizer.special_pattern.split(text)):
            self.check_fits(len(token_ids), at_least=True)
            if piece in self.family.tile_markers:
                if not (size := next(tile_sizes, 0)):
                    raise RequestError(f"the chat template wrote a stray {piece}", code="template_error")
                tile_starts.append(len(token_ids))
                token_ids += [self._tokenizer.special_ids[piece]] * size
            elif piece in self._tokenizer.special_ids:
                token_ids.append(self._tokenizer.special_ids[piece])
            else:
                token_ids += self._encode(piece)
        return token_ids, tile_starts

    def _encode(self, text: str) -> list[int]:
        self.check_fits(len(text) // _MAX_CHARACTERS_A_TOKEN, at_least=True)
        token_ids = self._tokenizer.encode_text(text.replace(_GUARD, ""))
        self.check_fits(len(token_ids), at_least=True)
        return token_ids
