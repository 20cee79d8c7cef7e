import pyarrow as pa
import pytest
from pydantic import BaseModel, model_validator

from prefill_pool.api import AskStage, SetupError
from tests.support.samples import drawing, file_bytes


class Unicorn(BaseModel, extra="forbid"):
    asleep: bool

    @model_validator(mode="after")
    def _refuse(self):
        raise ValueError("there are none")


def test_a_stage_fills_in_each_rows_cells_and_runs_a_models_validators(tiny_model):
    choices, photo, titles = ["cat", "dog"], file_bytes(drawing(1)), ["mug", "{photo}", None]
    questions = [{"text": "Is it a {Title}? {{title}}", "choices": choices}, {"text": "What?", "schema": Unicorn}]
    stage = AskStage(
        "photo",
        questions,
        scores=True,
        pool=None,
        model=str(tiny_model),
        in_process=True,
        precision="f32",
        detail="low",
    )
    texts = [f"Is it a {title}? {{title}}" for title in ("mug", "{photo}", "")]
    with stage._pool as pool:
        wanted = [answer.scores["cat"] for answer in pool.ask(photo, *texts, choices=choices)]
        rows = stage(pa.table({"photo": [photo] * 3, "title": titles}))
        assert rows["q1_p_cat"].to_pylist() == pytest.approx(wanted, rel=1e-3) and len(set(wanted)) == 3
        assert all("is no valid Unicorn" in error for error in rows["error"].to_pylist())
        with pytest.raises(SetupError, match=r"has \{Title\}, but the columns of the data are 'photo'"):
            stage(pa.table({"photo": [photo]}))
