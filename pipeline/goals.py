"""What a body asks of the model, and how that enters its fingerprint."""

from collections import defaultdict
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from ..configs.errors import RequestError
from ..engine.tasks import Classify, Embed, Encode, Generate, Goal, Prompt, Repetition, SamplingParams, Score, Spelling
from ..models.registry import Model
from ..models.tokenizer import Tokenizer
from .bodies import Body, ChatBody, EmbeddingsBody, EncodeBody, RepetitionDetection
from .formats import other_among
from .prompts import PromptBuilder


def goal_of(body: Body, prompt: Prompt, model: Model, prompts: PromptBuilder) -> Goal:
    if isinstance(body, EmbeddingsBody):
        return Embed()
    if isinstance(body, EncodeBody):
        return Encode(body.return_embeddings)
    limit, thinking_end = body.token_limit, prompts.thinking_end(body)
    if (asked := body.classification) and limit != 0:
        spellings = spellings_of(tuple(asked.choices), model.tokenizer)
        return Classify(len(asked.choices), spellings, other_among(asked.choices, asked.other), prompts.follow_up(body))
    if body.choices and limit != 0:
        return Score(prompts.choice_tokens(body, body.choices))
    if limit is None or limit == model.context_tokens:  # docling's client says the latter for "as many as fit"
        limit = max(1, model.context_tokens - len(prompt.token_ids), body.min_tokens)
    _check_token_ids(body, model.family.decoder.config.vocab_size)
    # DocTags are special tokens, and without them a page has no structure.
    keeps_tags = model.writes_doctags and "skip_special_tokens" not in body.model_fields_set
    return Generate(
        max_tokens=limit,
        sampling=_sampling(body, model),
        seed=body.seed,
        n=body.n,
        grammar=body.form.grammar(prompts.reply_lead(body)) if body.form else None,
        stop=tuple(body.stop),
        stop_token_ids=tuple(body.stop_token_ids),
        include_stop=body.include_stop_str_in_output,
        min_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        repetition=_repetition(body.repetition_detection),
        skip_special_tokens=body.skip_special_tokens and not keeps_tags,
        logprobs=body.logprobs,
        top_logprobs=body.top_logprobs,
        open_ended=body.token_limit is None,
        thinking_end=thinking_end,
    )


def asked_for(body: Body, goal: Goal) -> list[object]:
    """Users' outputs hold digests of this. So a field outside the first lists appears only if it is not its default."""
    asked: list[object] = [body.cache_salt, body.return_token_ids]
    if isinstance(body, EmbeddingsBody):
        return [*asked, "embed", body.encoding_format]
    if isinstance(body, EncodeBody):
        return [*asked, "encode", body.return_embeddings]
    if body.echo is not None:
        asked.append(["responses", body.echo])
    if calling := body.calling:
        asked.append(["tools", [it.name for it in calling.functions], calling.is_demanded, calling.is_parallel])
    if isinstance(goal, Classify):
        return [*asked, "classify", body.choices, goal.other, *filter(None, [body.chat_template_kwargs])]
    if not isinstance(goal, Generate):
        return [*asked, "score", body.choices, *filter(None, [body.chat_template_kwargs])]
    if goal.thinking_end is not None and not body.include_reasoning:
        asked.append("without reasoning")
    given, defaults = _options(goal), _options(Generate(0))
    names = ("max_tokens", "temperature", "top_p", "seed", "stop", "logprobs", "top_logprobs")
    asked += ["generate", *map(given.pop, names)]
    return asked + [[name, value] for name, value in sorted(given.items()) if value != defaults[name]]


def _sampling(body: ChatBody, model: Model) -> SamplingParams:
    """The request's options, and for those that it leaves out the model's own, as far as they have an effect."""
    given = {name: getattr(body, name) for name in SamplingParams.__annotations__ if name in body.model_fields_set}
    defaults = model.sampling_defaults
    if not body.temperature:
        defaults = {name: value for name, value in defaults.items() if name == "repetition_penalty"}
    if body.n > 1:  # Greedy answers would all be the same.
        given.setdefault("temperature", 1.0)
    options: dict[str, Any] = defaults | given | {"logit_bias": tuple(sorted(body.logit_bias.items()))}
    options["top_k"] = max(0, options.get("top_k", 0))
    return SamplingParams(**options)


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


@lru_cache(maxsize=64)
def spellings_of(choices: tuple[str, ...], tokenizer: Tokenizer) -> tuple[Spelling, ...]:
    """Each choice in every usual case, with and without a space before it.

    A spelling that would fit two choices ("US" and "us") counts only for the one that is written so.
    """
    owners = defaultdict[str, set[int]](set)
    for index, choice in enumerate(choices):
        for text in (choice.lower(), choice.upper(), choice.capitalize(), choice.title()):
            owners[text].add(index)
    owners.update((choice, {index}) for index, choice in enumerate(choices))
    spellings = {
        tuple(tokenizer.encode_text(space + text)): (min(indices), bool(space))
        for text, indices in sorted(owners.items())
        for space in ("", " ")
        if len(indices) == 1
    }
    return tuple(Spelling(choice, tokens, begins_word) for tokens, (choice, begins_word) in spellings.items())
