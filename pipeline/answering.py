"""One request's way: validated and turned into tasks, sent to a pool, and answered in OpenAI's form."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

from ..cache.schema.keys import canonical, digest
from ..configs.errors import RequestError, SetupError
from ..configs.settings import Detail, Precisions, Settings
from ..engine.tasks import Executor, Goal, Outcome, Prompt, Task
from ..media.corrections import corrections_by_name
from ..media.pages import Shown
from ..models.layout import Tiling
from ..models.registry import Model
from ..storage.reader import MediaReader
from .bodies import CHAT_URL, Body, ChatBody, EmbeddingsBody, EncodeBody, parse_body, without_prediction
from .embeddings import EmbeddingPipeline
from .file_parts import with_pages_of_files
from .goals import asked_for, goal_of
from .prompts import PromptBuilder
from .released_answers import with_literal_choices, with_released_limit
from .requests import Request
from .responses import (
    Json,
    chat_response,
    checked_response_bytes,
    embeddings_response,
    encode_response,
    new_id,
)
from .responses_api import response_of
from .submitting import ModelPipeline, PipelineRecipe, Prepared
from .templates import ChatTemplate

_SYSTEM_FINGERPRINT_FORMAT = "0.1.0"  # Not the package's version: a change retires every answer saved from a server.


def load_template(model: Model, settings: Settings) -> ChatTemplate:
    if settings.chat_template is None:
        return ChatTemplate(model.checkpoint.chat_template())
    try:
        return ChatTemplate(settings.chat_template.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read the chat template {settings.chat_template}: {error}") from None


class Pipeline(ModelPipeline):
    def __init__(
        self, model: Model, template: ChatTemplate, settings: Settings, precisions: Precisions, pool: Executor | None
    ) -> None:
        super().__init__(settings, precisions, pool)
        self.model, self._template, self.embeddings = model, template, EmbeddingPipeline(settings, precisions, pool)
        self.prompts, self.detail = PromptBuilder(model, template, settings.detail), settings.detail
        self._token_bytes = model.family.decoder.input_width * (4 if precisions.encoder.endswith("f32") else 2)
        self.model_name, self.kinds = settings.served_model_name or settings.model, tuple(model.family.placeholders)
        self._model_aliases = {None, self.model_name, settings.model, model.id.source, Path(model.id.source).name}
        self.embedding_names = sorted(self.embeddings.names - self._model_aliases)

    def description(self) -> Json:
        own, *equivalents = map(self.system_fingerprint, self.precisions)
        # A request's own fingerprints cover its detail, so pools that differ only in their default share answers.
        models = [self.system_fingerprint(precision, "high") for precision in self.precisions]
        fingerprints = {"fingerprint": own, "equivalent_fingerprints": equivalents, "model_fingerprints": models}
        about: Json = {"id": self.model_name, "media": self.kinds, "detail": self.detail}
        if "video" in self.kinds:
            usual = self.model.family.tiling("video", Tiling(), self.detail)
            assert usual.max_frames and usual.fps
            about |= {"video_s": usual.max_frames / usual.fps}
        return about | fingerprints | {"embedding_names": self.embedding_names}

    @property
    def recipe(self) -> PipelineRecipe:
        return partial(_on_node, self._template.text, self.settings, self._pools_precisions)

    def system_fingerprint(self, precision: str | None = None, detail: Detail | None = None) -> str:
        """Covers all that decides an answer, the request aside."""
        defaults = [canonical(self.model.sampling_defaults)] if self.model.sampling_defaults else []
        return digest("system", _SYSTEM_FINGERPRINT_FORMAT, *self._system(precision, detail), *defaults)

    def released_line_fingerprint(self, route: str, body: object, precision: str) -> str:
        """The `line_fingerprint` of release c9bb5a2, which covered the model too."""
        asked = canonical([route, without_prediction(body)])
        return digest("line", asked, *self._system(precision), *corrections_by_name(asked))

    def _system(self, precision: str | None, detail: Detail | None = None) -> tuple[str, ...]:
        return *self._model_digests, precision or self.precision, self._template.text, detail or self.detail

    @cached_property
    def _model_digests(self) -> tuple[str, ...]:
        return self.model.id.vision_digest, self.model.id.language_digest, self.model.checkpoint.settings_digest()

    def check_model(self, name: str | None) -> None:
        if name not in self._model_aliases:
            message = f"model {str(name)[:200]!r} is not served: this pool has {self.model_name!r}"
            message += f", and for /v1/embeddings {self.embeddings.name!r} too"
            raise RequestError(message, 404, "model_not_found")

    def prepare(self, url: str, raw_body: object, reader: MediaReader) -> Prepared:
        body = parse_body(url, raw_body)
        if isinstance(body, EmbeddingsBody) and body.model in self.embedding_names:
            return self.embeddings.prepare(url, raw_body, reader)
        self.check_model(body.model)
        body, reader = with_pages_of_files(body, reader)
        if isinstance(body, EncodeBody):
            prompts, shown = self.prompts.from_parts(body, reader)
        elif isinstance(body, EmbeddingsBody) and body.input:
            prompts, shown = [self.prompts.from_input(given, body) for given in body.input], dict[str, Shown]()
        else:
            prompt, shown = self.prompts.from_messages(body.messages or [], body, reader)
            prompts = [prompt]
        tasks = tuple(Task(new_id(), prompt, self._goal(body, prompt)) for prompt in prompts)
        for task in tasks:
            if not task.prompt.token_ids and not isinstance(body, EncodeBody):
                raise RequestError("the chat template wrote an empty prompt", code="template_error")
            self.prompts.check_fits(len(task.prompt.token_ids), task.extra_tokens)
        media = {item: it.content.data for item, it in shown.items()}
        fingerprint_at, leases = self._fingerprints(body, tasks), tuple(it.lease for it in shown.values())
        return Prepared(body, tasks, media, fingerprint_at(self.precision), fingerprint_at, leases)

    def precision_of(self, reply: Json, body: Body, prompt: Prompt) -> str | None:
        """Which of `precisions` gives `body` the reply's fingerprint, if this is its prompt."""
        tasks = [Task("", prompt, self._goal(body, prompt))]
        return self.matching(reply["fingerprint"], self._fingerprints(body, tasks))

    def released_form(self, body: object, reply: Json) -> Json | None:
        """The request as an earlier release would have run it, if `reply` may be that answer and is still right."""
        response, context = reply["response"]["body"], self.model.context_tokens
        return with_literal_choices(body, response) or with_released_limit(body, response, context)

    def answered_at(self, request: Request, prepared: Prepared, reply: Json) -> str | None:
        if precision := super().answered_at(request, prepared, reply):
            return precision
        may_be_released = request.route == CHAT_URL and reply["fingerprint"]
        form = self.released_form(request.body, reply) if may_be_released else None
        with contextlib.suppress(RequestError):  # No release took a file part.
            return self.precision_of(reply, parse_body(request.route, form), prepared.tasks[0].prompt) if form else None
        return None

    def checked_response_bytes(self, prepared: Prepared) -> int:
        if not isinstance(prepared.body, EncodeBody):
            return 0
        tokens = sum(task.prompt.tile_tokens for task in prepared.tasks)
        return checked_response_bytes(prepared.body, tokens, self.model.family)

    def embedding_bytes(self, prepared: Prepared) -> int:
        return self._token_bytes * sum(task.prompt.tile_tokens for task in prepared.tasks)

    def count(self, counts: Counter[str]) -> None:
        counts.update(dict(zip(("templates.hits", "templates.misses"), self._template.take_counts(), strict=True)))
        super().count(counts)

    def respond(self, body: Body, tasks: Sequence[Task], as_arrays: bool, outcomes: Sequence[Outcome]) -> Json:
        if tasks[0].embedding_model:
            return self.embeddings.respond(body, tasks, as_arrays, outcomes)
        if isinstance(body, ChatBody):
            response = chat_response(body, tasks[0], outcomes[0], self.model.tokenizer)
            response = response if body.echo is None else response_of(response, tasks[0].id, body.echo)
        elif isinstance(body, EncodeBody):
            response = encode_response(body, tasks, outcomes, self.model.family, as_arrays)
        else:
            response = embeddings_response(body, tasks, outcomes)
        return response | {"model": self.model_name}

    def _goal(self, body: Body, prompt: Prompt) -> Goal:
        return goal_of(body, prompt, self.model, self.prompts)

    def _fingerprints(self, body: Body, tasks: Sequence[Task]) -> Callable[[str], str]:
        """Users' outputs hold these, so they must stay as they are."""
        asked = asked_for(body, tasks[0].goal)
        prompts = [[task.prompt.token_ids, [span.digest for span in task.prompt.spans]] for task in tasks]
        weights = self.model.id.vision_digest, self.model.id.language_digest
        fields = canonical(asked), canonical(prompts), *weights
        return lambda precision: digest("fingerprint", *fields, precision, self._template.text)


def _on_node(template: str, settings: Settings, precisions: Precisions, model: Model | None) -> Pipeline:
    assert model
    return Pipeline(model, ChatTemplate(template), settings, precisions, None)
