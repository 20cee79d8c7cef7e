"""What a body asks of the model, and how that enters its fingerprint."""

from dataclasses import asdict

from ..configs.errors import RequestError
from ..engine.tasks import Embed, Encode, Generate, Goal, Prompt, Repetition, Sampling, Score
from ..models.registry import Model
from .bodies import Body, ChatBody, EmbeddingsBody, EncodeBody, RepetitionDetection
from .prompts import PromptBuilder

DEFAULT_MAX_TOKENS = 256


def goal_of(body: Body, prompt: Prompt, model: Model, prompts: PromptBuilder) -> Goal:
    if isinstance(body, EmbeddingsBody):
        return Embed()
    if isinstance(body, EncodeBody):
        return Encode(body.return_embeddings)
    limit = body.token_limit
    if body.choices and limit != 0:
        return Score(prompts.choice_tokens(body, body.choices))
    if limit is None or limit == model.context_tokens:  # docling's client says the latter for "as many as fit"
        room = model.context_tokens - len(prompt.token_ids)
        limit = max(1, min(limit or DEFAULT_MAX_TOKENS, room), body.min_tokens)
    _check_token_ids(body, model.family.decoder.config.vocab_size)
    sampling = {name: getattr(body, name) for name in Sampling.__annotations__}
    sampling["logit_bias"] = tuple(sorted(body.logit_bias.items()))
    return Generate(
        max_tokens=limit,
        sampling=Sampling(**sampling),
        seed=body.seed,
        n=body.n,
        grammar=body.form.grammar(prompts.reply_lead(body)) if body.form else None,
        stop=tuple(body.stop),
        stop_token_ids=tuple(body.stop_token_ids),
        include_stop=body.include_stop_str_in_output,
        min_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        repetition=_repetition(body.repetition_detection),
        skip_special_tokens=body.skip_special_tokens,
        logprobs=body.logprobs,
        top_logprobs=body.top_logprobs,
    )


def asked_for(body: Body, goal: Goal) -> list[object]:
    """Users' outputs hold digests of this. So a field outside the first lists appears only if it is not its default."""
    asked: list[object] = [body.cache_salt, body.return_token_ids]
    if isinstance(body, EmbeddingsBody):
        return [*asked, "embed", body.encoding_format]
    if isinstance(body, EncodeBody):
        return [*asked, "encode", body.return_embeddings]
    if not isinstance(goal, Generate):
        return [*asked, "score", body.choices, *filter(None, [body.chat_template_kwargs])]
    given, defaults = _options(goal), _options(Generate(0))
    names = ("max_tokens", "temperature", "top_p", "seed", "stop", "logprobs", "top_logprobs")
    asked += ["generate", *map(given.pop, names)]
    return asked + [[name, value] for name, value in sorted(given.items()) if value != defaults[name]]


def _options(goal: Generate) -> dict[str, object]:
    options = vars(goal) | vars(goal.sampling) | {"grammar": goal.grammar and asdict(goal.grammar)}
    options["repetition"] = goal.repetition and asdict(goal.repetition)
    del options["sampling"]
    return options


def _repetition(asked: RepetitionDetection) -> Repetition | None:
    return Repetition(**asked.model_dump()) if asked.max_pattern_size else None


def _check_token_ids(body: ChatBody, vocabulary: int) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if not all(0 <= token_id < vocabulary for token_id in getattr(body, name)):
            raise RequestError(f"{name}: token ids go from 0 to {vocabulary - 1}")
