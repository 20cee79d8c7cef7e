"""What a pipeline hands to a pool, what comes back, and what an engine tells its pool meanwhile."""

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..configs.errors import RequestError, SetupError
from ..models.layout import Layout, Tiling

if TYPE_CHECKING:
    from ..models.registry import ModelId

TileSource = Literal["prefix_hits", "local_hits", "redis_hits", "disk_hits", "encoded"]
TokenSource = Literal["local_hits", "redis_hits", "computed"]
MissKind = Literal["new", "lost", "other_settings", "cache_down", "unknown"]
FinishReason = Literal["stop", "length", "repetition"]

SENTENCE_TOKENS = 24  # the most that a classifier follows of a reply


@dataclass(frozen=True)
class Span:
    """One picture or video of a prompt, and the positions that its tiles fill."""

    digest: str  # of the file's bytes and `tiling`
    name: str  # for error messages only
    tiling: Tiling
    layout: Layout
    tile_starts: tuple[int, ...]
    pages: int = 1  # of the document that it is a page of; only the response tells it
    checksum: str = ""  # of the file's bytes alone; only the record of misses goes by it

    @property
    def end(self) -> int:
        return self.tile_starts[-1] + self.layout.tile_tokens


@dataclass(frozen=True)
class Prompt:
    """A prompt carries its own items, and nothing else does: there is no list of a batch's items to key by."""

    token_ids: list[int]
    spans: tuple[Span, ...] = ()
    cache_salt: str = ""
    spans_before_text: int = 0  # how many come before any text of the request's own; only stats read it
    prediction: str | None = None  # Drafts are taken from this text, which changes no answer and enters no key.

    @property
    def items(self) -> list[tuple[str, int, int]]:
        """Each span's digest, start and end, as keys take them."""
        return [(span.digest, span.tile_starts[0], span.end) for span in self.spans]

    @property
    def tile_tokens(self) -> int:
        return sum(span.layout.tiles * span.layout.tile_tokens for span in self.spans)


@dataclass(frozen=True)
class SamplingParams:
    """How a token is picked. Each default changes nothing."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Grammar:
    source: str  # in llguidance's Lark
    lead: str  # The white space that the model's replies begin with. The grammar has it, and the answer does not.


@dataclass(frozen=True)
class Repetition:
    """An answer is in a loop once it ends in `min_count` copies of one pattern of tokens."""

    max_pattern_size: int
    min_pattern_size: int
    min_count: int
    doctags: bool = False  # Coordinates do not count, and what real pages repeat must go on for longer.


@dataclass(frozen=True)
class Generate:
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    seed: int | None = None
    n: int = 1  # answers, from one prefill
    grammar: Grammar | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop: bool = False  # in the text: the stop string or token that ended it, but never the model's end token
    min_tokens: int = 0
    ignore_eos: bool = False
    repetition: Repetition | None = None
    skip_special_tokens: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    open_ended: bool = False  # The request set no limit, so `max_tokens` is the rest of the context.
    thinking_end: int | None = None  # The model thinks up to this token. Only then does the answer begin.


@dataclass(frozen=True)
class Score:
    choices: tuple[tuple[int, ...], ...]  # token ids


class Spelling(NamedTuple):
    choice: int
    tokens: tuple[int, ...]
    begins_word: bool  # It has a space in front, so it can stand inside a sentence.


class FollowUp(NamedTuple):
    """The tokens that end a reply and ask whether a choice is meant, around its spelling."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    yes: int  # the token that tells this answer from the other
    no: int


@dataclass(frozen=True)
class Classify:
    choices: int
    spellings: tuple[Spelling, ...]
    other: int | None  # the choice that stands for all that the rest do not cover
    follow_up: FollowUp


@dataclass(frozen=True)
class Embed:
    pass


@dataclass(frozen=True)
class Encode:
    """Its prompt has one span and no token ids: the item's tiles lie end to end. An embedding model takes texts too."""

    returns_embedding: bool = True  # or else it makes sure that Redis and the disk hold every tile
    embedding_model: "ModelId | None" = None  # whose towers run, in place of the pool's own encoder


@dataclass(frozen=True)
class Errand:
    """A function that a worker runs beside its engine (`workers/errands.py`). Its prompt is empty."""

    work: bytes
    files: tuple[int, ...] = ()  # hashes of what it reads, by which errands that share a file find one worker
    requests: int = 1  # that it stands for


Goal = Generate | Score | Classify | Embed | Encode | Errand


@dataclass(frozen=True)
class Task:
    id: str  # random, never a client's
    prompt: Prompt
    goal: Goal
    urgent: bool = False  # somebody is waiting for it, so it goes before batches
    streams: bool = False

    @property
    def embedding_model(self) -> "ModelId | None":
        return self.goal.embedding_model if isinstance(self.goal, Encode) else None

    @property
    def requests(self) -> int:
        return self.goal.requests if isinstance(self.goal, Errand) else 1

    @property
    def extra_tokens(self) -> int:
        """The most tokens that can follow the prompt."""
        if isinstance(self.goal, Score):
            return max(map(len, self.goal.choices))
        if isinstance(self.goal, Classify):
            longest = max(len(spelling.tokens) for spelling in self.goal.spellings)
            return SENTENCE_TOKENS + len(self.goal.follow_up.before) + longest + len(self.goal.follow_up.after)
        return self.goal.max_tokens if isinstance(self.goal, Generate) else 0


@dataclass(frozen=True)
class Sampled:
    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Completion:
    text: str
    token_count: int
    scored: tuple[Sampled, ...]  # each token, if `logprobs` was asked for
    finish_reason: FinishReason
    repeats_from: int | None = None  # in a loop: the character of `text` where its pattern's second copy begins
    accepted_drafts: int = 0  # in tokens
    rejected_drafts: int = 0
    reasoning: str | None = None
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Generated:
    completions: tuple[Completion, ...]


@dataclass(frozen=True)
class Scored:
    logprobs: tuple[float, ...]


@dataclass(frozen=True)
class Classified:
    probabilities: tuple[float, ...]  # Without a choice for the rest, they lack what the model gave to none of them.


@dataclass(frozen=True)
class Embedded:
    vector: NDArray[np.float32]


@dataclass(frozen=True)
class Encoded:
    embedding: NDArray[Any] | None  # [tokens, width], in the stored precision


@dataclass(frozen=True)
class Returned:
    value: bytes  # of an errand


Output = Generated | Scored | Classified | Embedded | Encoded | Returned


@dataclass(frozen=True)
class Outcome:
    """A task's answer, and where each of its tiles and tokens came from."""

    output: Output
    worker: str
    chunks: int
    tiles: tuple[tuple[TileSource, ...], ...]  # for each span, for each tile
    tokens: Counter[TokenSource] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)  # why it missed and what it saved, by the stats' names


OnText = Callable[[tuple[str, ...]], object]  # gets the text so far of each answer of a task that streams


class Executor(Protocol):
    def submit(self, task: Task, media: Mapping[str, bytes], on_text: OnText | None = None) -> Future[Outcome]:
        """`media` holds the bytes behind the task's digests. The future may fail with a `RequestError`."""

    def count(self, counts: Counter[str]) -> None:
        """Adds to the stats, by dotted name."""


@dataclass(frozen=True)
class TilesMissing:
    """A task has tiles to encode, which idle workers could help with."""

    task_id: str
    first_token: int  # tiles before it are not needed
    missing_tiles: int


@dataclass(frozen=True)
class Prefilled:
    """The dear part of a task is over, so its worker has room for another."""

    task_id: str
    tiles_encoded: int
    tokens_computed: int


@dataclass(frozen=True)
class TextDelta:
    """A task that streams has more text. The event repeats what came before, and the receiver takes the new part."""

    task_id: str
    texts: tuple[str, ...]  # of each answer, and all of it so far, so that a rerun elsewhere can be told from new text


@dataclass(frozen=True)
class Finished:
    task_id: str
    result: Outcome | RequestError | SetupError  # the last is a pool's, while it has no worker


Event = TilesMissing | Prefilled | TextDelta | Finished
