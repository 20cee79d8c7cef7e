"""Requests for the embedding model, which gives a text, a picture or a video one vector of length 1."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from ..cache.schema.keys import canonical, digest
from ..configs.errors import RequestError
from ..configs.settings import Precisions, Settings
from ..engine.tasks import Embedded, Encode, Encoded, Executor, Outcome, Prompt, Span, Task
from ..media.items import open_item, shared_digest
from ..media.pages import Shown, shown_by
from ..models.registry import EmbeddingModel, Model, ModelId, load_embedding_model, load_same_embedding_model
from ..storage.reader import MediaReader, media_name
from .bodies import Body, EmbeddingsBody, parse_body
from .items import asked_tiling, hold_item
from .messages import MediaPart, TextPart
from .responses import Json, embeddings_response, new_id
from .submitting import ModelPipeline, PipelineRecipe, Prepared

_MAX_CHARACTERS_A_TOKEN = 128  # Text past this is refused without being tokenised.


class EmbeddingPipeline(ModelPipeline):
    """The model is loaded when it is first needed, unless it is given."""

    def __init__(
        self, settings: Settings, precisions: Precisions, pool: Executor | None, model: EmbeddingModel | None = None
    ) -> None:
        super().__init__(settings, precisions, pool)
        self.name, self._model, self._lock = settings.embedding_model, model, threading.Lock()
        self.names = {self.name, Path(self.name).name}

    @property
    def model(self) -> EmbeddingModel:
        with self._lock:
            self._model = self._model or load_embedding_model(self.name)
            return self._model

    def description(self) -> Json:
        own, *others = fingerprints = list(map(self._fingerprint, self.precisions))
        about = {"id": self.name, "media": ["image", "video"], "detail": "high", "dimensions": self.model.family.width}
        return about | {"fingerprint": own, "equivalent_fingerprints": others, "model_fingerprints": fingerprints}

    @property
    def recipe(self) -> PipelineRecipe:
        return partial(_on_node, self.model.id, self.settings, self._pools_precisions)

    def prepare(self, url: str, raw_body: object, reader: MediaReader) -> Prepared:
        body = parse_body(url, raw_body)
        assert isinstance(body, EmbeddingsBody)
        media, goal = dict[str, Shown](), Encode(embedding_model=self.model.id)
        prompts = [
            self._text(given, body) if isinstance(given, str | list) else self._item(given, body, reader, media)
            for given in body.input or [_only_part(body)]
        ]
        asked = [body.cache_salt, body.return_token_ids, body.encoding_format]
        asked_and_prompts = canonical([asked, [[it.token_ids, [span.digest for span in it.spans]] for it in prompts]])

        def fingerprint_at(precision: str) -> str:
            return digest("fingerprint", asked_and_prompts, self._fingerprint(precision))

        tasks, leases = tuple(Task(new_id(), it, goal) for it in prompts), tuple(it.lease for it in media.values())
        held = {item: shown.content.data for item, shown in media.items()}
        return Prepared(body, tasks, held, fingerprint_at(self.precision), fingerprint_at, leases)

    def respond(self, body: Body, tasks: Sequence[Task], as_arrays: bool, outcomes: Sequence[Outcome]) -> Json:
        assert isinstance(body, EmbeddingsBody)
        response = embeddings_response(body, tasks, [replace(it, output=_vector_of(it)) for it in outcomes])
        return response | {"model": self.name, "system_fingerprint": self._fingerprint(self.precision)}

    def _fingerprint(self, precision: str) -> str:
        return digest("embedding model", self.model.id.vision_digest, self.model.id.language_digest, precision)

    def _text(self, text: str | list[int], body: EmbeddingsBody) -> Prompt:
        """As the towers were trained: in lower case, with an end token, and padded."""
        if isinstance(text, list):
            raise RequestError("input: the embedding model takes text, and no token ids")
        tokenizer, room = self.model.tokenizer, self.model.family.text.tokens
        end, padding = (tokenizer.special_ids[tokenizer.named_tokens[name]] for name in ("eos_token", "pad_token"))
        token_ids = [*tokenizer.encode_text(text[: room * _MAX_CHARACTERS_A_TOKEN].lower()), end]
        if len(token_ids) > room or len(text) > room * _MAX_CHARACTERS_A_TOKEN:
            message = f"the text {text[:40]!r}... is longer than the {room} tokens that the embedding model takes"
            raise RequestError(message, code="context_length_exceeded")
        return Prompt(token_ids + [padding] * (room - len(token_ids)), cache_salt=body.cache_salt)

    def _item(self, part: MediaPart, body: EmbeddingsBody, reader: MediaReader, media: dict[str, Shown]) -> Prompt:
        family, name = self.model.family, media_name(part.source.url)
        tiling, shown = (
            family.tiling(part.kind, asked_tiling(part, body), "high"),
            shown_by(reader.lease(part.source.url), name),
        )
        hold_item(media, item := shared_digest(shown.content, tiling.options), shown)
        layout = family.layout(open_item(shown.content.data, name, tiling), tiling)
        span = Span(item, name, tiling, layout, tuple(range(layout.tiles)), shown.pages, shown.content.checksum)
        return Prompt([], (span,), body.cache_salt)


def _only_part(body: EmbeddingsBody) -> str | MediaPart:
    part, *others = (part for message in body.messages or () for part in message.content)
    if others:
        raise RequestError("messages: the embedding model takes one text or one picture. Give several as input")
    return part.text if isinstance(part, TextPart) else part


def _vector_of(outcome: Outcome) -> Embedded:
    """A video's is the mean direction of its frames'."""
    assert isinstance(outcome.output, Encoded) and outcome.output.embedding is not None
    tiles = outcome.output.embedding.astype(np.float32)
    total = (tiles / np.linalg.norm(tiles, axis=1, keepdims=True)).sum(0)
    return Embedded(total / np.linalg.norm(total))


def _on_node(model_id: ModelId, settings: Settings, precisions: Precisions, _: Model | None) -> EmbeddingPipeline:
    return EmbeddingPipeline(settings, precisions, None, _same_model(model_id))


_same_model = lru_cache(1)(load_same_embedding_model)  # A job has a round for each few thousand rows.
