"""The one class that resumes: it saves each reply as it comes, and finds the saved answer that a request may keep."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain, filterfalse, islice, takewhile
from pathlib import Path
from typing import Self

from ..configs.errors import SetupError
from ..configs.files import replacing
from ..storage.locks import locked
from ..storage.scratch import scratch_errors
from .backends.protocol import Backend
from .fingerprints import Fingerprints
from .released_answers import server_answer_by_name
from .replies import Fate, Outcome, ReplyFile, error_message, parsed_line, serialised, unasked_reply
from .reply_index import Location, ReplyIndex
from .requests import IndexedRequests, Request
from .responses import Json
from .saved_answers import Saved, SavedAnswers, has_same_names

log = logging.getLogger(__name__)

# New requests and saved ones take turns, so that the pool has work while the saved answers are checked.
_NEW_AT_A_TURN, _SAVED_AT_A_TURN = 64, 512
_FEW_NEW = 50  # So many go to a server at once. A batch would wait until every saved answer is checked.


class Journal(SavedAnswers):
    """It never throws an answer away, and it holds its lock until it is closed.

    What it has of `SavedAnswers` is for any thread, and the rest for one.
    """

    held = 0  # replies that wait in memory for their turn

    def __init__(self, path: Path | None, others: Sequence[tuple[Path, str]] = (), is_output: bool = False) -> None:
        """Without a `path`, what it saves lasts only until it is closed.

        `others` are more files of replies, which are only read, each with its name for messages. The journal that
        `is_output` is a batch's output file: its user reads it, so it ends in order and with one reply a request.
        """
        self._name, self._path, self.is_output = path, path and path.resolve(), is_output
        with contextlib.ExitStack() as self._resources, self._naming_files():
            removed = [(aside, str(aside))] if self._path and (aside := removed_file(self._path)).exists() else []
            self._own = self._open_own()
            self._files = [*(self._open_other(*other) for other in [*removed, *others]), self._own]
            self._aside = 0 if removed else -1
            self._index = self._resources.enter_context(contextlib.closing(ReplyIndex(self._scan())))
            resources = self._resources.pop_all()
        self._resources = resources
        self.batch_note = self._path and self._path.with_name(f"{self._path.name}.batch")  # names servers' batches
        self.total = self.saved_count = 0  # the round's requests, and those of them with an answer under their id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def is_empty(self) -> bool:
        return not self._index.last_earlier

    def answers_to(self, custom_id: str | None) -> list[Json]:
        """The saved answers under an id, the newest first, whether they stand or not."""
        return [reply for _, reply in self.saved(custom_id)]

    def plan(self, requests: IndexedRequests) -> None:
        """Begins a round. The replies of earlier rounds stay, until this one gives their requests others."""
        with self._naming_files():
            self._requests, (self.total, self.saved_count) = requests, self._index.plan(requests)
        self._unsent = self._index.numbers()
        self._next, self._is_next_due = next(self._unsent, None), False

    def planned(self, is_saved: bool) -> Iterator[int]:
        return self._index.planned(is_saved)

    def in_order_of_work(self, wants_new: Callable[[], bool]) -> Iterator[Request]:
        """The round's requests but for follow-ups. The new ones come first, for as long as they are wanted."""
        new, saved = (filterfalse(self._requests.is_follow_up, self.planned(is_saved)) for is_saved in (False, True))
        count = 1
        are_few_new = self.total - self.saved_count <= _FEW_NEW < self.saved_count
        while count:
            count = 0
            for number in takewhile(lambda _: wants_new(), islice(new, _NEW_AT_A_TURN)):
                count, request = count + 1, self._requests[number]
                yield request._replace(delivery="live") if are_few_new and request.delivery == "batch" else request
            for number in islice(saved, _SAVED_AT_A_TURN):
                count += 1
                yield self._requests[number]._replace(is_saved=True)

    def follow_ups(self, number: int) -> Iterator[tuple[Request | Outcome, bool]]:
        """What a request's reply has made due, each with whether it has an answer under its id."""
        for due, request in self._requests.follow_ups(number, self._reply_in_round):
            is_saved = self._index.has_answer(due)
            yield request._replace(is_saved=is_saved) if request else Outcome("unasked", unasked_reply(due)), is_saved

    def saved(self, custom_id: str | None) -> Iterator[Saved]:
        return ((place, reply) for place, reply in self._replies_to(custom_id) if not reply.get("error"))

    def orphans(self, number: int, keys: Iterable[int]) -> Iterator[Saved]:
        return ((place, self._read(location)) for key in keys for place, location in self._index.orphans(key))

    def orphan_keys(self) -> Iterator[int]:
        """Those for which `orphans` finds any in this round, in ascending order."""
        return self._index.orphan_keys()

    def adopt(self, reply: Json) -> bool:
        return self._index.adopt(reply)

    def record(self, outcome: Outcome, backend: Backend) -> Outcome:
        """Saves a request's reply. If its media could not be read, an answer that may still be right stands in."""
        with self._naming_files():
            if outcome.reply.get("media_unread"):
                outcome = self._unverified(outcome.reply, backend) or outcome
            if (place := outcome.place) is None and outcome.fate != "unasked":
                offset = self._own.append([line := outcome.line or serialised(outcome.reply)])
                place = self._index.add((len(self._files) - 1, offset, len(line)), outcome.reply)
            self._index.settle(outcome.reply["line"], place, outcome.fate)
        self._is_next_due |= outcome.reply["line"] == self._next
        return outcome

    def next_replies(self, is_over: bool = False) -> Iterator[Json]:
        """The round's replies that follow those given so far without a gap, or once it is over all that are left."""
        while self._next is not None and (self._is_next_due or is_over):
            if reply := self._reply_in_round(self._next):
                self._next = next(self._unsent, None)
                yield reply
            elif is_over:
                self._next = next(self._unsent, None)
            else:
                self._is_next_due = False

    def replies(self) -> Generator[Json, None, None]:
        """Each request's last reply over all rounds, by ascending number."""
        return (self._reply_at(number, location) for number, location in self._index.settled())

    def fates(self) -> dict[Fate, int]:
        """How many of those `replies` met each fate."""
        return self._index.fates()

    def settle_as_written(self) -> None:
        """Takes each line's last reply unchecked, for an output whose input cannot have changed."""
        for place, (_, reply) in enumerate(self._scan(), 1):
            self._index.settle(reply["line"], place, "kept")

    def finish(self) -> None:
        """Ends the job: an output is put in order, and another journal loses the copies that newer ones replace."""
        with self._naming_files():
            if self.is_output:
                self._set_aside()
                self._rewrite(self._numbered(number, location) for number, location in self._index.settled())
            elif self._path and (current := self._index.current(len(self._files) - 1)):
                self._rewrite(map(self._raw, current))
            self._own.sync()

    def _unverified(self, failure: Json, backend: Backend) -> Outcome | None:
        """An answer that was set aside, or whose request has failed since on its media, is known to be outdated."""
        replies = self._replies_to(failure["custom_id"], with_aside=False)
        if not (saved := list(takewhile(lambda found: not found[1].get("error"), replies))):
            return None
        prints = Fingerprints(request := self._requests[failure["line"]], backend)
        for place, reply in saved:
            named_by = reply["model_fingerprint"] if has_same_names(reply, prints, backend) else None
            named_by = named_by or server_answer_by_name(reply, request, backend.model)
            if given_by := backend.vouch(request, reply, named_by):
                reply |= {"line": request.number, "model_fingerprint": given_by}
                return Outcome("unverified", reply, place, error_message(failure))
        return None

    def _set_aside(self) -> None:
        """Copies the answers that have no request any more to a file that later runs look into as well."""
        assert self._path
        displaced, aside, count = self._index.displaced(self._aside), removed_file(self._path), 0
        if not (first := next(displaced, None)):
            return
        if not aside.exists():
            with replacing(aside, like=self._path):
                pass
        elif excess := aside.stat().st_mode & ~self._path.stat().st_mode:  # Nobody may read it who may not read this.
            aside.chmod(aside.stat().st_mode & ~excess)
        with aside.open("a+b", buffering=0) as file:
            target = ReplyFile(file, aside)
            if file.tell() and file.seek(-1, 2) >= 0 and file.read(1) != b"\n":  # A full disk has torn its last line.
                target.append([b"\n"])
            for count, location in enumerate(chain([first], displaced), 1):  # noqa: B007
                target.append([self._raw(location)])
            target.sync()
        log.warning("%d earlier answers no longer fit their line, or have none; they are in %s", count, aside)

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        assert self._path
        with replacing(self._path, self._path.with_name(f".{self._path.name}.sorting")) as draft:
            self._resources.enter_context(locked(draft, self._busy))  # The new file must not lie unlocked.
            with draft.open("wb") as target:
                target.writelines(lines)

    def _numbered(self, number: int, location: Location) -> bytes:
        raw, field = self._raw(location), b', "line": %d, "fingerprint": ' % number
        return raw if field in raw else serialised(json.loads(raw) | {"line": number})

    def _replies_to(self, custom_id: str | None, with_aside: bool = True) -> Iterator[tuple[int, Json]]:
        for place, location in self._index.saved(custom_id):
            is_wanted = with_aside or not _is_aside(self._files[location[0]])
            if is_wanted and (reply := self._read(location))["custom_id"] == custom_id:
                yield place, reply

    def _reply_in_round(self, number: int) -> Json | None:
        return (location := self._index.settled_in_round(number)) and self._reply_at(number, location)

    def _reply_at(self, number: int, location: Location) -> Json:
        return self._read(location) | {"line": number} if location[2] else unasked_reply(number)

    def _read(self, location: Location) -> Json:
        return parsed_line(self._raw(location))

    def _raw(self, location: Location) -> bytes:
        return self._files[location[0]].read(*location[1:])

    def _scan(self) -> Iterator[tuple[Location, Json]]:
        for number, file in enumerate(self._files):
            for offset, length, reply in file.scan(is_strict=not _is_aside(file)):
                yield (number, offset, length), reply

    def _open_own(self) -> ReplyFile:
        if not self._path:
            return ReplyFile(self._resources.enter_context(tempfile.TemporaryFile(buffering=0)), "the journal")
        _check_regular(self._path, self._name)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.open("ab").close()
        self._resources.enter_context(locked(self._path, self._busy))
        return ReplyFile(self._resources.enter_context(self._path.open("a+b", buffering=0)), self._path)

    def _open_other(self, path: Path, name: str) -> ReplyFile:
        _check_regular(path, name)
        return ReplyFile(self._resources.enter_context(path.open("rb", buffering=0)), name)

    @property
    def _busy(self) -> str:
        return f"another run is writing to {self._name}"

    @contextlib.contextmanager
    def _naming_files(self) -> Iterator[None]:
        try:
            with scratch_errors("the index of the answers"):
                yield
        except OSError as error:
            raise SetupError(f"{error.filename or self._name or tempfile.gettempdir()}: {error.strerror}") from None


def removed_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.removed")


def _is_aside(file: ReplyFile) -> bool:
    return str(file.name).endswith(".removed")


def _check_regular(path: Path, name: object) -> None:
    if path.exists() and not path.is_file():
        raise SetupError(f"the output {name} is not a regular file")
