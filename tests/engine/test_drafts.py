"""A prediction saves steps, and changes no answer."""

import re
from types import SimpleNamespace

import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.engine.drafts import Drafter
from prefill_pool.models.registry import Model
from prefill_pool.pipeline.fingerprints import Fingerprints
from prefill_pool.pipeline.requests import Request
from tests.support.documents import pdf, text
from tests.support.rig import Rig
from tests.support.samples import assert_same, chat, image, numbers, url_of, words

BLOCK_BYTES = 2 * 2 * 32 * 32 * 4  # of the tiny model in f32
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 100)


def spelling(question="Go", **fields):
    """The tiny model's tokens are bytes, and only some runs of those are text."""
    return chat(question, **{"max_tokens": 60, "temperature": 1, "seed": 1, "logit_bias": LETTERS} | fields)


def predicting(body, content):
    return body | {"prediction": {"type": "content", "content": content}}


def predictions(response):
    """A true one, one that is partly true, and a lie."""
    true = "".join(said for said, _ in words(response))
    return true, f"{true[30:]} and {true[:12]}?{true[13:30]}", "".join(f"{letter}{letter}?" for letter in true)


def drafted(response):
    details = response["usage"]["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def with_steps(rig, body):
    [future], steps = rig.start(body), []
    rig.step_until(lambda: steps.append(None) or future.done())
    return future.result(), len(steps)


@pytest.fixture(scope="module")
def shared_rig(new_rig):
    return new_rig()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"logprobs": False, "top_logprobs": 0},
        {"temperature": 0, "repetition_penalty": 1.02, "frequency_penalty": 0.5},
        {"n": 3},
        {"max_tokens": 2},
        {"stop": ["e", "t"], "min_tokens": 20},
        {"logit_bias": {ord("a"): 100}, "repetition_detection": {"max_pattern_size": 2, "min_count": 9}},
        {"structured_outputs": {"regex": "[a-z]{9} and [a-z]{9}"}},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_an_answer_is_the_same_with_any_prediction(shared_rig, fields):
    wanted = shared_rig.answer(body := spelling(**fields))
    for response in shared_rig.together(*(predicting(body, content) for content in predictions(wanted))):
        assert words(response) == words(wanted)
        assert response["usage"]["completion_tokens"] == wanted["usage"]["completion_tokens"]
        if body["logprobs"]:
            assert_same([response], [wanted])


def test_a_true_prediction_saves_most_steps_and_a_lie_is_soon_left_alone(shared_rig):
    wanted, plain_steps = with_steps(shared_rig, body := spelling(max_tokens=200))
    (true, true_steps), (_, partly_steps), (lie, lie_steps) = (
        with_steps(shared_rig, predicting(body, content)) for content in predictions(wanted)
    )
    assert true_steps < plain_steps / 6 and partly_steps < plain_steps / 3 and lie_steps <= plain_steps
    assert drafted(true) == (plain_steps - true_steps, 0) and drafted(lie)[1] < 50
    assert "completion_tokens_details" not in wanted["usage"]


def test_in_int16_drafts_change_no_bit(tiny_model):
    rig = Rig(tiny_model, precision="int16")
    wanted = rig.answer(body := spelling())
    for content in predictions(wanted):
        assert numbers(rig.answer(predicting(body, content))) == numbers(wanted)


@pytest.mark.parametrize("settings", [{"chunk_tokens": 5}, {"attention": "plain"}])
def test_drafts_survive_short_chunks_and_preemption(new_rig, shared_rig, settings):
    bodies = [spelling(f"{seed}?", seed=seed, n=2) for seed in range(3)]
    wanted = shared_rig.together(*bodies)
    rig = new_rig(kv_cache_bytes=5 * BLOCK_BYTES, **settings)
    responses = rig.together(*(predicting(b, predictions(w)[1]) for b, w in zip(bodies, wanted, strict=True)))
    assert_same(responses, wanted)
    assert all(drafted(response)[0] for response in responses) and rig.engine.kv.blocks.available == 5


def test_a_draft_never_outgrows_a_pool_that_holds_the_answer(new_rig, shared_rig):
    rig, whole = new_rig(kv_cache_bytes=3 * BLOCK_BYTES), shared_rig.answer(spelling(max_tokens=200))
    said, room = words(whole)[0][0], 3 * 32 - whole["usage"]["prompt_tokens"]
    body = predicting(spelling(max_tokens=200, stop=said[room - 6 : room]), said)
    assert words(rig.answer(body)) == [(said[: room - 6], "stop")]


def test_a_prediction_may_come_in_parts_and_enters_no_fingerprint(shared_rig):
    parts = [{"type": "text", "text": "ab"}, {"type": "text", "text": "c"}]
    plain, predicted = shared_rig.prepare(spelling()), shared_rig.prepare(predicting(spelling(), parts))
    assert predicted.tasks[0].prompt.prediction == "abc" and predicted.fingerprint == plain.fingerprint
    backend = SimpleNamespace(model=None, answerer_of=lambda _: None)
    requests = (Request(1, "a", url_of(body), body) for body in (spelling(), predicting(spelling(), parts)))
    one, other = (Fingerprints(request, backend) for request in requests)
    assert one.line == other.line and one.content() == other.content() is not None
    with pytest.raises(RequestError, match="prediction"):
        shared_rig.prepare(spelling(prediction={"type": "content", "content": 5}))


def test_a_text_layer_is_the_default_only_for_a_model_that_writes_doctags(new_rig, shared_rig, tmp_path, monkeypatch):
    (path := tmp_path / "a.pdf").write_bytes(pdf(text("Two  words"), ""))
    monkeypatch.setattr(Model, "writes_doctags", True)
    reader, (written, blank) = new_rig(), (chat(image(f"{path}#page={page}"), "Read") for page in (1, 2))

    def prediction(rig, body):
        return rig.prepare(body).tasks[0].prompt.prediction

    assert [prediction(reader, body) for body in (written, blank, chat(image(1)))] == ["Two words", "", None]
    assert prediction(reader, predicting(written, "")) is prediction(shared_rig, written) is None


class WordTokenizer:
    """It cuts DocTags as granite-docling's does, and a token's id is its text."""

    special_pattern = re.compile(r"(</?(?!loc)\w+>)")
    special_ids = {tag: tag for tag in ("<text>", "</text>")}  # noqa: RUF012
    token_bytes = staticmethod(str.encode)

    def encode_text(self, text):
        return re.findall(r"></?(?=loc)| ?[a-zA-Z]+|\d+|.", text, re.DOTALL)


@pytest.mark.parametrize(
    ("answer", "draft"),
    [
        ("<text>", "<loc_"),
        ("<text><loc_", ""),
        ("<text><loc_1", "><loc_"),
        ("<text><loc_1><loc_2><loc_3><loc_4", ">We saw"),
        ("<text><loc_1><loc_2><loc_3><loc_4>We saw one</text>", "\n<text><"),
        ("We saw one</text>\n<text><loc_1><loc_2><loc_3><loc_4>", "We saw two"),
        ("We saw one</text>\n<text><loc_1><loc_2><loc_3><loc_4>We saw", " two"),
    ],
)
def test_doctags_are_drafted_in_reading_order_and_never_a_coordinate(answer, draft):
    drafter = Drafter("We saw one We saw two", WordTokenizer(), doctags=True)
    drafter.record(re.findall(r"</?text>|.", answer, re.DOTALL), 0, 0)
    assert "".join(drafter.draft()) == draft
