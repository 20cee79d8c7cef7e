"""A stage of a Ray Data pipeline. It sees only Arrow tables, and so needs no Ray of its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..configs.errors import SetupError
from ..data.answers import AnsweredRow
from ..data.questions import questions_in
from ..data.row_requests import RowRequests
from ..data.rows import Row, RowStore
from ..data.sinks.table_layout import TableLayout
from ..data.sources.objects import row_of
from ..data.templates import templates_of
from ..pipeline.journal import Journal
from ..pipeline.run import run
from .pool import Pool


class AskStage:
    """For `Dataset.map_batches` with `batch_format="pyarrow"`. Adds to each row the columns of `ask --wide`.

    Each question has the keys of a `[[question]]` in a TOML file, and its schema may be a pydantic model.
    `{column}` in its text is that row's cell.
    """

    def __init__(
        self,
        media_column: str,
        questions: Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        scores: bool = False,
        pool: str | None = "default",
        **settings: Any,
    ) -> None:
        if not questions or not all(isinstance(question, Mapping) for question in questions):
            raise SetupError('questions must be a list such as [{"name": "caption", "text": "What is this?"}]')
        self._media_column, self._questions = media_column, questions_in(questions, system)
        self._layout = TableLayout(None, self._questions, wide=True, scores=scores)
        self._pool = Pool(pool=pool, **settings)

    def __call__(self, batch: Any) -> Any:
        from ..data.sinks.parquet import arrow_table  # pyarrow is slow to load

        self._check(batch)
        # The types come from the questions, so that batches agree even where a column holds only nulls.
        answers = arrow_table(self._layout.columns, self._layout.cells(self._answered(batch)))
        for name, column in zip(answers.column_names, answers.columns, strict=True):
            while name in batch.column_names:  # An earlier stage has left its own `error`.
                name = f"ask_{name}"
            batch = batch.append_column(name, column)
        return batch

    def _check(self, batch: Any) -> None:
        if not hasattr(batch, "append_column"):
            raise SetupError(f'AskStage got a {type(batch).__name__}: give map_batches batch_format="pyarrow"')
        if self._media_column not in batch.column_names:
            raise SetupError(f"there is no column {self._media_column!r}, only {', '.join(batch.column_names)}")
        if taken := [name for name in self._layout.columns if name in batch.column_names and name != "error"]:
            raise SetupError(f"the data has a column {taken[0]!r} already: give the question another name")

    def _answered(self, batch: Any) -> Iterator[AnsweredRow]:
        templates = templates_of(self._questions, {"the data": batch.column_names})
        cells = batch.select(list({column for template in templates for column in template.columns})).to_pylist()
        backend = self._pool._workers.open_backend()
        kinds, media = backend.model.kinds, enumerate(_cells(batch[self._media_column]))
        rows = RowStore(_row(cell, f"item {at}", kinds)._replace(cells=cells[at]) for at, cell in media)
        requests = RowRequests(rows, templates, backend.detail, kinds, "live")
        with Journal(None) as journal:
            yield from requests.answered(run(requests, backend, journal))


def _cells(column: Any) -> Iterator[Any]:
    for chunk in column.chunks:
        # Arrow's own tensors would come out of `to_pylist` flat.
        yield from chunk.to_numpy_ndarray() if hasattr(chunk, "to_numpy_ndarray") else chunk.to_pylist()


def _row(cell: Any, name: str, kinds: Collection[str]) -> Row:
    if isinstance(cell, list):
        return Row.of_several([_row(it, f"{name} ({at})", kinds) for at, it in enumerate(cell or [None], 1)], {})
    is_struct = isinstance(cell, dict)  # as Hugging Face stores a picture
    return row_of(cell.get("bytes") or cell.get("path") if is_struct else cell, name, kinds)
