"""A stage of a Ray Data pipeline. It sees only Arrow tables, and so needs no Ray of its own."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import BaseModel, ValidationError

from ..asking.items import Item
from ..asking.placeholders import Template
from ..asking.questions import Answer, Question, questions_in
from ..asking.records import Records
from ..asking.sources import Sources
from ..asking.survey import Finding
from ..configs.errors import SetupError, describe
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
        self._schemas = [question.get("schema") for question in questions]
        self._records = Records(Sources(), self._questions, wide=True, scores=scores)
        self._pool = Pool(pool=pool, **settings)

    def __call__(self, batch: Any) -> Any:
        from ..asking.parquet import typed_arrays  # pyarrow is slow to load

        self._check(batch)
        columns, rows = self._records.columns, list(self._records.rows(self._findings(batch)))
        # The types come from the questions, so that batches agree even where a column holds only nulls.
        for name, column in zip(columns, typed_arrays(columns, rows), strict=True):
            while name in batch.column_names:  # An earlier stage has left its own `error`.
                name = f"ask_{name}"
            batch = batch.append_column(name, column)
        return batch

    def _check(self, batch: Any) -> None:
        if not hasattr(batch, "append_column"):
            raise SetupError(f'AskStage got a {type(batch).__name__}: give map_batches batch_format="pyarrow"')
        if self._media_column not in batch.column_names:
            raise SetupError(f"there is no column {self._media_column!r}, only {', '.join(batch.column_names)}")
        if taken := [name for name in self._records.columns if name in batch.column_names and name != "error"]:
            raise SetupError(f"the data has a column {taken[0]!r} already: give the question another name")

    def _findings(self, batch: Any) -> list[Finding]:
        """Each row has questions of its own, so rows are asked side by side."""
        templates = [Template(question, {"the data": batch.column_names}) for question in self._questions]
        cells = {column: batch[column].to_pylist() for template in templates for column in template.columns}
        rows = ({column: values[place] for column, values in cells.items()} for place in range(len(batch)))
        questions = ([template.about(row) for template in templates] for row in rows)
        with ThreadPoolExecutor(self._pool._window()) as threads:
            return list(threads.map(self._finding, _media(batch[self._media_column]), questions))

    def _finding(self, medium: Any, questions: list[Question]) -> Finding:
        answers = list(map(_validated, list(self._pool._ask([medium], questions)), self._schemas))
        return Finding(Item(answers[0].file, key="", url=""), dict(enumerate(answers)))


def _validated(answer: Answer, schema: object) -> Answer:
    """A pydantic model's own validators can ask for more than its schema does."""
    try:
        if isinstance(schema, type) and issubclass(schema, BaseModel) and answer.answer and not answer.cut:
            schema.model_validate_json(answer.answer)
    except ValidationError as error:
        return Answer(
            answer.file, answer.question, error=f"{answer.answer} is no valid {error.title}: {describe(error)}"
        )
    return answer


def _media(column: Any) -> Iterator[Any]:
    for chunk in column.chunks:
        # Arrow's own tensors would come out of `to_pylist` flat.
        for cell in chunk.to_numpy_ndarray() if hasattr(chunk, "to_numpy_ndarray") else chunk.to_pylist():
            yield cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell  # as Hugging Face stores it
