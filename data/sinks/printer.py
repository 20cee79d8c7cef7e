"""Answers on standard output: as a person reads them, or as JSON lines."""

import re
from collections.abc import Iterable
from typing import TextIO

from ..answers import Answer, AnsweredRow
from ..cells import json_line
from .table_layout import TableLayout

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.


def print_rows(target: TextIO, as_json: bool, layout: TableLayout, rows: Iterable[AnsweredRow]) -> None:
    for row in rows:
        if as_json or layout.wide:
            lines = list(map(json_line, layout.cells([row])))
        else:
            lines = [_UNPRINTABLE.sub("\ufffd", _in_words(answer, layout)) for answer in row.answers.values()]
        print(*lines, sep="\n", file=target, flush=True)


def _in_words(answer: Answer, layout: TableLayout) -> str:
    said = f"error: {answer.error}" if answer.error else f"{answer.answer}{' [cut]' * answer.cut}"
    if answer.scores and layout.scores:
        said += f" ({', '.join(f'{choice} {share:.0%}' for choice, share in answer.scores.items())})"
    elif answer.probability is not None:
        said += f" ({answer.probability:.0%})"
    if answer.detail:
        said += f" [{answer.detail} detail]"
    question = f"{answer.question}  " if len(layout.questions) > 1 else ""
    return f"{answer.file}: {question}{said}".replace("\n", "\n    ")
