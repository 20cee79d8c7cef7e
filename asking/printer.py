"""Answers on standard output: as a person reads them, or as JSON lines."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import TextIO

from .cells import json_line
from .questions import Answer
from .records import Records
from .survey import Finding

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.


class Printer:
    def __init__(self, records: Records, target: TextIO, as_json: bool) -> None:
        self._records, self._target, self._as_json = records, target, as_json
        self.printed = 0  # items

    def write(self, findings: Iterable[Finding]) -> None:
        """Prints those that are left."""
        for finding in islice(findings, self.printed, None):
            self.print(finding)

    def print(self, finding: Finding) -> None:
        if self._as_json:
            lines = [json_line(row) for row in self._records.rows([finding])]
        else:
            lines = [_UNPRINTABLE.sub("\ufffd", self._in_words(answer)) for answer in finding.answers.values()]
        print(*lines, sep="\n", file=self._target, flush=True)
        self.printed += 1

    def _in_words(self, answer: Answer) -> str:
        said = f"error: {answer.error}" if answer.error else f"{answer.answer}{' [cut]' * answer.cut}"
        if answer.scores and self._records.scores:
            said += f" ({', '.join(f'{choice} {share:.0%}' for choice, share in answer.scores.items())})"
        elif answer.probability is not None:
            said += f" ({answer.probability:.0%})"
        if answer.detail:
            said += f" [{answer.detail} detail]"
        question = f"{answer.question}  " if len(self._records.questions) > 1 else ""
        return f"{answer.file}: {question}{said}".replace("\n", "\n    ")
