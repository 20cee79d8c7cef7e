"""The requests of a run whose media the nodes read: they go out in pieces, and only names and answers pass here."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from ..configs.errors import RequestError
from ..engine import tasks
from ..storage.addresses import split_part
from ..workers.errands import packed
from .attempts import Attempts
from .backends.protocol import Backend
from .journal import Journal
from .pieces import Piece, PieceResult, Round
from .replies import Outcome, error_message, failed_reply, parsed_line
from .requests import Request, media_urls
from .responses import new_id
from .saved_answers import Saved

# A piece is to be on its worker about so long, beside a few others. Shorter ones cost the head more, but the answers
# of a piece are saved only together, and a job's last one runs alone.
_PIECE_S = 10.0
_MAX_PIECE_REQUESTS = 256
_FIRST_PIECES_A_WORKER = 8  # until one has shown how long a request takes
_WINDOW_A_PIECE = 8  # A window of so many requests allows one piece under way: 64 a worker, for long answers.


class _Entry(NamedTuple):
    request: Request
    may_send: bool
    origins: Sequence[str]
    file: int  # a hash of what is downloaded for it, which requests that share it should find on one worker
    orphans: Sequence[Saved] | None = None  # once a node has asked for them


class NodeAttempts(Attempts):
    """Whatever a node cannot read is attempted here, as are the requests that name a file of this machine."""

    def __init__(self, backend: Backend, journal: Journal | None) -> None:
        super().__init__(backend, journal)
        assert backend.nodes
        self._nodes, self._journal, self._round_name = backend.nodes, journal, new_id()
        orphan_keys = np.fromiter(journal.orphan_keys() if journal else (), np.uint32)
        is_output = bool(journal and journal.is_output)
        round_ = Round(self._nodes.pipeline.recipe, backend.detail, bool(journal), is_output, orphan_keys)
        self._shared = {self._round_name: packed(round_)}
        # Checking a saved answer is far quicker than giving one, so each kind has a queue and a size of its own.
        self._waiting, self._sizes = {False: deque[_Entry](), True: deque[_Entry]()}, {False: 1, True: 1}
        self._pieces: dict[Future[tasks.Outcome], list[_Entry]] = {}
        self._max_pieces = _FIRST_PIECES_A_WORKER * backend.workers
        self._unread: dict[int, tuple[Sequence[str], str]] = {}  # by number: the origins, and why a node failed there

    def start(self, request: Request, may_send: bool) -> None:
        urls = media_urls(request.body)
        origins = [origin for url in urls if (origin := self._nodes.origin_of(url))]
        if not urls or len(origins) < len(urls) or request.fault or request.wants_arrays:
            super().start(request, may_send)
            return
        file = split_part(urls[-1])[0]
        file = file if file in request.reader.places else file.partition("#member=")[0]  # Its index is dear.
        self.count += 1
        self._waiting[request.is_saved].append(_Entry(request, may_send, origins, hash(file)))
        self._send_due()

    def next_outcome(self) -> tuple[Outcome, bool]:
        outcome, was_saved = super().next_outcome()
        if (unread := self._unread.pop(outcome.reply["line"], None)) and not outcome.reply.get("media_unread"):
            for origin in unread[0]:
                self._nodes.note_failure(origin, unread[1])
        return outcome, was_saved

    def close(self) -> None:
        super().close()
        for sent in list(self._pieces):
            sent.cancel()

    def _wait_for_news(self) -> None:
        self._send_due(is_idle=True)
        super()._wait_for_news()

    def _send_due(self, is_idle: bool = False) -> None:
        """A piece goes once it is full. A shorter one costs as much, so it goes only if both sides lack work."""
        for is_saved, waiting in self._waiting.items():
            while waiting and len(self._pieces) < self._max_pieces:
                size = self._sizes[is_saved]
                if len(waiting) <= size and not (is_idle and len(self._pieces) < 2 * self._backend.workers):
                    break
                entries = [waiting.popleft() for _ in range(min(size, len(waiting)))]
                # The questions about one picture stay together. A document's pages need not.
                while waiting and len(entries) < _MAX_PIECE_REQUESTS and _show_the_same(entries[-1], waiting[0]):
                    entries.append(waiting.popleft())
                self._send(entries)

    def _send(self, entries: list[_Entry]) -> None:
        if any(not self._nodes.origin_of(origin) for origin in {it for entry in entries for it in entry.origins}):
            self._attempt_here(entries)
            return
        ids = [entry.request.id for entry in entries if entry.request.is_saved]
        saved = {id_: list(self._journal.saved(id_)) for id_ in ids} if self._journal else {}
        orphans = {entry.request.number: entry.orphans for entry in entries if entry.orphans is not None}
        piece = Piece(self._round_name, [entry[:2] for entry in entries], saved, orphans)
        origins, files = {it for entry in entries for it in entry.origins}, {entry.file for entry in entries}
        self._pieces[sent := self._nodes.send(piece, origins, self._shared, files, len(entries))] = entries
        sent.add_done_callback(lambda _: self._news.put(partial(self._receive, sent)))

    def _receive(self, sent: Future[tasks.Outcome]) -> None:
        entries, self._max_pieces = self._pieces.pop(sent), self._backend.window // _WINDOW_A_PIECE
        try:
            self._take(self._nodes.result_of(sent), entries)
        except RequestError as error:
            if error.code != "worker_died":
                self._attempt_here(entries)
            elif len(entries) > 1:  # Only the request that kills workers is to fail.
                for entry in entries:
                    self._send([entry])
            else:
                request = entries[0].request
                self._outcomes.append((Outcome.of(failed_reply(request.number, request.id, error)), request.is_saved))
        self._send_due()

    def _take(self, result: PieceResult, entries: list[_Entry]) -> None:
        by_number, read = {entry.request.number: entry for entry in entries}, list[str]()
        for outcome in result.outcomes:
            if outcome.line:
                outcome.reply.update(parsed_line(outcome.line))
            entry = by_number[number := outcome.reply["line"]]
            if outcome.reply.get("media_unread"):
                self._unread[number] = entry.origins, error_message(outcome.reply)
                self._attempt_here([entry])
            elif self._has_lost_its_orphan(entry, outcome):
                self._attempt_here([entry])
            else:
                self._outcomes.append((outcome, entry.request.is_saved))
                read += entry.origins
        for number, keys in result.orphan_keys.items():
            assert self._journal
            again = by_number[number]._replace(orphans=list(self._journal.orphans(number, keys)))
            self._waiting[again.request.is_saved].append(again)
        self._nodes.note_reads(read)
        self._backend.count(result.counts)
        is_saved = entries[0].request.is_saved
        if is_saved or result.counts:  # Requests that failed or were skipped say nothing of the pace.
            fitting = int(len(entries) * _PIECE_S / max(result.seconds, 1e-3))
            self._sizes[is_saved] = max(1, min(fitting, _MAX_PIECE_REQUESTS))

    def _has_lost_its_orphan(self, entry: _Entry, outcome: Outcome) -> bool:
        """Whether it keeps an orphan that another request has adopted meanwhile."""
        is_adopted = outcome.fate == "kept" and any(it["id"] == outcome.reply["id"] for _, it in entry.orphans or ())
        return bool(is_adopted and self._journal and not self._journal.adopt(outcome.reply))

    def _attempt_here(self, entries: Iterable[_Entry]) -> None:
        for entry in entries:
            self.count -= 1
            super().start(entry.request, entry.may_send)


def _show_the_same(one: _Entry, other: _Entry) -> bool:
    return one.file == other.file and media_urls(one.request.body) == media_urls(other.request.body)
