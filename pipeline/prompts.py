"""From messages to a prompt: token ids, and the spans that its own pictures fill."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from ..cache.keys import item_digest
from ..configs.errors import RequestError
from ..configs.settings import Detail
from ..models.registry import Model
from ..models.tiling import Grid, Tiling
from .bodies import CommonBody, ImagePart, ImageUrl, Message, TextPart
from .media import MAX_REQUEST_MEDIA_BYTES, MediaReader, media_name
from .pictures import upright_size
from .tasks import Prompt, Span
from .templates import ChatTemplate

# Set after each character of users' text that could begin a special token, until the template's own special tokens
# have been found. A lone surrogate, so no valid text holds one.
_GUARD = "\ud800"
_MAX_CHARACTERS_A_TOKEN = 128  # text past this cannot fit the context, and is refused without being tokenised


class _Item(NamedTuple):
    digest: str
    name: str
    tiling: Tiling
    grid: Grid


class PromptBuilder:
    def __init__(self, model: Model, template: ChatTemplate, detail: Detail) -> None:
        self._family, self._tokenizer, self._template, self._detail = model.family, model.tokenizer, template, detail
        self._guards = {ord(token[0]): token[0] + _GUARD for token in self._tokenizer.special_ids}
        self._context_tokens = self._family.text.max_position_embeddings

    def from_messages(
        self, messages: Sequence[Message], body: CommonBody, reader: MediaReader, ask_for_reply: bool
    ) -> tuple[Prompt, dict[str, bytes]]:
        """The prompt, and the very bytes that its digests were taken from."""
        urls = [part.image_url for message in messages for part in message.content if isinstance(part, ImagePart)]
        pieces = self._render(self._plain(messages), ask_for_reply).split(self._family.image_token)
        if len(pieces) != len(urls) + 1:
            raise RequestError(
                f"the chat template placed {len(pieces) - 1} of {len(urls)} images", code="template_error"
            )
        media: dict[str, bytes] = {}
        items: list[_Item] = []
        for url in urls:
            items.append(self._read_item(url, body, reader, media))
            if sum(map(len, media.values())) > MAX_REQUEST_MEDIA_BYTES:
                raise RequestError(f"its media pass the limit of {MAX_REQUEST_MEDIA_BYTES >> 20} MiB", 413, "too_large")
            if len(items) < len(urls):  # before reading more
                self.check_fits(sum(item.grid.tiles for item in items) * self._family.tile_tokens, at_least=True)
        layouts = [*(self._family.layout(item.grid) for item in items), ""]
        token_ids, tile_starts = self._tokenize("".join(map("".join, zip(pieces, layouts, strict=True))))
        starts = iter(tile_starts)
        spans = (
            Span(*item, tuple(next(starts) for _ in range(item.grid.tiles)), self._family.tile_tokens) for item in items
        )
        return Prompt(token_ids, tuple(spans), body.cache_salt), media

    def from_input(self, given: str | list[int], body: CommonBody) -> Prompt:
        if isinstance(given, str):
            return Prompt(self._encode(given), cache_salt=body.cache_salt)
        if not all(0 <= token_id < self._family.text.vocab_size for token_id in given):
            raise RequestError(f"input: token ids go from 0 to {self._family.text.vocab_size - 1}")
        return Prompt(given, cache_salt=body.cache_salt)

    def choice_tokens(self, messages: Sequence[Message], choices: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each choice as the template would write it in a reply, up to the end token."""
        history = self._plain(messages)
        lead = self._render(history, ask_for_reply=True)
        found: dict[tuple[int, ...], str] = {}
        for choice in choices:
            self.check_fits(len(choice) // _MAX_CHARACTERS_A_TOKEN, at_least=True)
            reply = {"role": "assistant", "content": [{"type": "text", "text": choice.translate(self._guards)}]}
            whole = self._render([*history, reply], ask_for_reply=False)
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

    def check_fits(self, prompt_tokens: int, extra_tokens: int = 0, at_least: bool = False) -> None:
        if prompt_tokens + extra_tokens > self._context_tokens:
            asked = f"{'at least ' * at_least}{prompt_tokens} tokens"
            asked += f" and its answer up to {extra_tokens}" * bool(extra_tokens)
            message = f"the prompt has {asked}, but the model's context holds {self._context_tokens}"
            raise RequestError(message, code="context_length_exceeded")

    def _read_item(self, url: ImageUrl, body: CommonBody, reader: MediaReader, media: dict[str, bytes]) -> _Item:
        options = body.mm_processor_kwargs
        split = options.do_image_splitting
        if url.detail == "low" or (url.detail == "auto" and split is None and self._detail == "low"):
            split = False
        tiling = self._family.tiling(split, options.size.longest_edge if options.size else None)
        data, name = reader.read(url.url), media_name(url.url)
        digest = item_digest(data, asdict(tiling))
        media[digest] = data
        return _Item(digest, name, tiling, self._family.grid(upright_size(data, name), tiling))

    def _plain(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Messages as transformers hands them to a template."""

        def part(given: TextPart | ImagePart) -> dict[str, str]:
            if isinstance(given, ImagePart):
                return {"type": "image"}
            return {"type": "text", "text": given.text.translate(self._guards)}

        texts = (given.text for message in messages for given in message.content if isinstance(given, TextPart))
        self.check_fits(sum(map(len, texts)) // _MAX_CHARACTERS_A_TOKEN, at_least=True)
        return [
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": [*map(part, message.content)],
            }
            | ({"name": message.name.translate(self._guards)} if message.name else {})
            for message in messages
        ]

    def _render(self, messages: list[dict[str, Any]], ask_for_reply: bool) -> str:
        return self._template.render(
            messages=messages, add_generation_prompt=ask_for_reply, **self._tokenizer.named_tokens
        )

    def _tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """Token ids, and where each tile starts among them."""
        token_ids: list[int] = []
        tile_starts: list[int] = []
        for piece in filter(None, self._tokenizer.special_pattern.split(text)):
            self.check_fits(len(token_ids), at_least=True)
            if piece == self._family.image_token:
                tile_starts.append(len(token_ids))
                token_ids += [self._tokenizer.special_ids[piece]] * self._family.tile_tokens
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
