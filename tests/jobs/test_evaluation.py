"""Scoring against the truth, with made-up answers."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.api import Pool
from prefill_pool.configs.errors import SetupError
from prefill_pool.data.answers import Answer, AnsweredRow
from prefill_pool.data.questions import Question
from prefill_pool.data.rows import Row
from prefill_pool.data.truth import truths_of
from prefill_pool.jobs.evaluation import Evaluation, best_threshold, held_out, summary, wilson_interval
from tests.support.jobs import answer_of
from tests.support.samples import write_pictures

PET, FLAG = Question(text="Pet?", choices=("Cat", "Dog", "Other")), Question(text="Is it?", choices=("Yes", "No"))


def labelled(*labels, column="label"):
    return [Row(f"{place}.png", "", "", cells={column: label}) for place, label in enumerate(labels)]


def test_the_report_counts_labels_as_people_write_them(caplog):
    rows = labelled("cat", " DOG ", "dog", "horse", "", None, "Cat", "Cat")
    said = [("Cat", 0.9), ("Cat", 0.6), ("Other", 0.8), ("Other", 0.7), ("Dog", 1), ("Dog", 1)]
    answers = [Answer(row.name, "", text, sure, value=text) for row, (text, sure) in zip(rows, said, strict=False)]
    answers += [Answer("failed", "", error="lost"), Answer("skipped", "")]
    evaluation = Evaluation(truths_of([PET], ["pet"], "Label", ["label"], rows), ["pet"], empty_is_answer=False)
    list(evaluation.scoring(AnsweredRow(row, {0: it}) for row, it in zip(rows, answers, strict=True)))
    report = evaluation.report()["pet"]
    assert (report["rows"], report["accuracy"], report["failed"]) == (4, 0.5, 1)
    assert report["confusion"]["Dog"] == {"Cat": 1, "Dog": 0, "Other": 1}
    assert [it["file"] for it in report["mistakes"]] == ["2.png", "1.png"]
    assert "count as Other, such as 'horse'" in caplog.text
    lines = list(summary(evaluation.report()))
    assert lines[1] == "  50.0% right (likely 15.0% to 85.0%) of 4 rows, and 1 more failed"
    assert lines[4].split() == ["Dog", "1", "0", "1"] and lines[6] == "  wrong: 2.png is Dog, not Other (80%)"


def test_a_truth_is_for_the_questions_that_it_fits_and_must_fit_one():
    rows = labelled(True, 0, "yes")
    [(place, truth)] = truths_of([PET, FLAG], ["pet", "flag"], "label", ["label"], rows).items()
    assert place == 1 and list(map(truth.of, rows)) == ["Yes", "No", "Yes"]
    for given_, cause in {"label": "none of its labels, such as 'true'", "lable": "the columns are 'label'"}.items():
        with pytest.raises(SetupError, match=cause):
            truths_of([PET], ["pet"], given_, ["label"], rows)


def test_a_stray_label_counts_for_the_choice_that_the_model_gives_the_rest():
    rows, question = labelled("horse", "Cat"), Question(text="Pet?", choices=("None", "Cat", "Other"))
    assert truths_of([question], ["pet"], "label", ["label"], rows)[0].of(rows[0]) == "Other"


def test_a_rows_folder_is_that_of_its_picture():
    urls = ["file:///a/my%20cats/1.png", "s3://b/my cats/1.pdf#page=2", "file:///a/x.zip#member=b/my cats/1.png"]
    assert {Row("1.png", "", url).folder for url in urls} == {"my cats"}


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe's example of 1998


@given(st.lists(st.tuples(st.sampled_from([0.001, 0.2, 0.21, 0.5, 0.9991, 0.9993]), st.booleans()), min_size=1))
def test_no_threshold_beats_the_best(rows):
    shares, is_first = map(np.array, zip(*rows, strict=True))
    best = best_threshold(shares, is_first)
    assert 0 < best < 1
    assert ((shares >= best) == is_first).sum() == max(((shares >= it) == is_first).sum() for it in [*shares, 1])


def test_a_threshold_is_judged_on_other_rows():
    chance = np.random.default_rng(1)
    noise = [held_out(chance.random(40), chance.random(40) < 0.5) for _ in range(200)]
    assert np.mean(noise) == pytest.approx(0.5, abs=0.03)  # On the rows that it was fitted on, it would get far more.
    shares = np.linspace(0.01, 0.99, 200)
    assert held_out(shares, shares > 0.8) > 0.98


def test_a_threshold_decides_the_answer_and_asks_nothing_again():
    scores = [{"choice": "Yes", "prob": 0.7}, {"choice": "No", "prob": 0.2}]
    response = {"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop", "choice_logprobs": scores}]}
    for threshold, wanted in {0.7: ("Yes", 0.7), 0.71: ("No", 0.2)}.items():
        answer = answer_of(question := FLAG.model_copy(update={"threshold": threshold}), response)
        assert (answer.answer, answer.probability) == wanted and question.identity == FLAG.identity
        assert FLAG.choices[np.argmax(question.weighed([0.7, 0.2]))] == answer.answer


def test_the_accuracy_is_that_of_the_table(tiny_model, tmp_path):
    write_pictures(tmp_path, *(f"{'ab'[number % 2]}/{number}.png" for number in range(6)))
    with Pool(model=str(tiny_model), in_process=True, detail="low") as pool:
        table = pool.table(tmp_path, ["One?", "Two?"], choices=["a", "b"], truth="folder", wide=True)
    evaluation = json.loads(table.schema.metadata[b"evaluation"])
    for name in ("q1", "q2"):
        right = [row[name] == row["folder"] == Path(row["file"]).parent.name for row in table.to_pylist()]
        assert (evaluation[name]["rows"], evaluation[name]["accuracy"]) == (6, np.mean(right))
