"""`{column}` in a question about a table's rows."""

import re
from collections.abc import Collection, Mapping

from ..configs.errors import SetupError
from .cells import as_text, find_column, listed
from .questions import Question

_BRACES = re.compile(r"\{(\{[^{}]+\})\}|\{([^{}]+)\}")
_NAME = re.compile(r"\w[\w .-]*")  # Other text in braces, such as an example of JSON, is only text.


class Template:
    """Parsed once, so that nothing in a cell is ever taken for a placeholder."""

    def __init__(self, question: Question, tables: Mapping[str, Collection[str]]) -> None:
        """`tables` has each table's columns by its name. Without any, braces mean nothing."""
        self.question, self._texts, self.columns = question, [""], list[str]()
        columns = {column for own in tables.values() for column in own}
        end = 0
        for match in _BRACES.finditer(question.text) if tables else ():
            name = match[2] or match[1][1:-1]
            if find_column(name, columns) or _NAME.fullmatch(name):
                self._texts[-1] += question.text[end : match.start()] + (match[1] or "")
                end = match.end()
                if match[2]:
                    self.columns.append(_checked(find_column(name, columns) or name, tables))
                    self._texts.append("")
        self._texts[-1] += question.text[end:]
        self._plain = question.model_copy(update={"text": self._texts[0]})

    def about(self, cells: Mapping[str, object]) -> Question:
        return self._plain.model_copy(update={"text": self.text_about(cells)}) if self.columns else self._plain

    def text_about(self, cells: Mapping[str, object]) -> str:
        text = self._texts[0]
        for column, after in zip(self.columns, self._texts[1:], strict=True):
            text += as_text(cells.get(column)) + after
        return text


def _checked(column: str, tables: Mapping[str, Collection[str]]) -> str:
    for name, columns in tables.items():
        if column not in columns:
            raise SetupError(
                f"a question has {{{column}}}, but the columns of {name} are {listed(columns)}. "
                f"For the braces themselves, write {{{{{column}}}}}."
            )
    return column
