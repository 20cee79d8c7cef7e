"""`{column}` in a question about a manifest's rows."""

import re

from ..configs.errors import SetupError
from .cells import as_text, find_column, listed
from .items import Item
from .questions import Question
from .sources import Sources

_BRACES = re.compile(r"\{(\{[^{}]+\})\}|\{([^{}]+)\}")
_NAME = re.compile(r"\w[\w .-]*")  # Other text in braces, such as an example of JSON, is only text.


class Template:
    """Parsed once, so that nothing in a cell is ever taken for a placeholder."""

    def __init__(self, question: Question, sources: Sources) -> None:
        self._question, self._texts, self._columns = question, [""], list[str]()
        end = 0
        for match in _BRACES.finditer(question.text) if sources.manifests else ():
            name = match[2] or match[1][1:-1]
            if find_column(name, sources.columns) or _NAME.fullmatch(name):
                self._texts[-1] += question.text[end : match.start()] + (match[1] or "")
                end = match.end()
                if match[2]:
                    self._columns.append(_column(name, sources))
                    self._texts.append("")
        self._texts[-1] += question.text[end:]

    def about(self, item: Item) -> Question:
        cells = [*(as_text(item.cells.get(column)) for column in self._columns), ""]
        text = "".join(before + cell for before, cell in zip(self._texts, cells, strict=True))
        return self._question if text == self._question.text else self._question.model_copy(update={"text": text})


def _column(name: str, sources: Sources) -> str:
    column = find_column(name, sources.columns) or name
    if sources.files:
        raise SetupError(
            f"a question has {{{name}}}, but {next(iter(sources.files)).name} is in no manifest: ask about it apart"
        )
    for manifest in sources.manifests:
        if column not in manifest.columns:
            raise SetupError(
                f"a question has {{{name}}}, but the columns of {manifest.name} are {listed(manifest.columns)}. "
                f"For the braces themselves, write {{{{{name}}}}}."
            )
    return column
