"""Choices as people mean them, against a scripted model whose every probability is known."""

import re

import numpy as np
import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.engine.classifier import Classifier
from prefill_pool.engine.sequence import Sequence
from tests.support.samples import assert_same, classify, image
from tests.support.tiny_model import VOCABULARY

END_TOKEN = 257
BLOCK_BYTES = 2 * 2 * 32 * 32 * 4  # of the tiny model in f32


@pytest.fixture(scope="module")
def rig(new_rig):
    return new_rig()


def scripted(rig, replies, choices, confirms=(), **fields):
    """For a model that gives each reply with its probability, and says yes if asked about a word in `confirms`."""

    def logits(continuation):
        script = replies
        if END_TOKEN in continuation:
            turn = bytes(token for token in continuation[continuation.index(END_TOKEN) :] if token < 256).decode()
            word, said = re.fullmatch(r"\nUser: Is it (.+)\?\nAssistant:(.*)", turn).groups()
            yes = 0.999 if word.lower() in confirms else 0.001
            script, continuation = {"Yes": yes, "No": 1 - yes}, [*said.encode()]
        masses = np.full(VOCABULARY, 1e-9)
        for text, mass in script.items():
            if (tokens := [*f" {text}".encode(), END_TOKEN])[: len(continuation)] == continuation:
                masses[tokens[len(continuation)]] += mass
        return np.log(masses).astype(np.float32)

    goal = rig.prepare(classify("What?", choices=choices, **fields)).tasks[0].goal
    classifier, waiting = Classifier(goal, rig.model), [Sequence([0], [], first_output=0)]
    while waiting:
        sequence = waiting.pop()
        sequence.computed = sequence.length
        rows = [logits(sequence.continuation[:end]) for end in range(sequence.first_output, sequence.length)]
        waiting += classifier.consume(sequence, np.stack(rows))
    return dict(zip(choices, classifier.output().probabilities, strict=True))


def near(**probabilities):
    return pytest.approx(probabilities, abs=0.02)


def test_spellings_count_together_however_the_choices_are_written(rig):
    replies = {"Yes.": 0.3, "yes": 0.2, "YES!": 0.1, "No.": 0.4}
    found = scripted(rig, replies, ["yes", "no"])
    assert found == near(yes=0.6, no=0.4)
    assert [*scripted(rig, replies, ["Yes", "NO"]).values()] == [*found.values()]


def test_choices_that_differ_only_in_case_stay_apart(rig):
    assert scripted(rig, {"US": 0.7, "us": 0.3}, ["us", "US"]) == near(us=0.3, US=0.7)


def test_a_word_that_only_begins_like_a_choice_is_not_it(rig):
    assert scripted(rig, {"Carrot.": 0.8, "Car.": 0.2}, ["Car", "Bus", "Other"]) == near(Car=0.2, Bus=0, Other=0.8)
    assert [*scripted(rig, {"10": 0.7, "1": 0.3}, ["1", "10"]).values()] == pytest.approx([0.3, 0.7], abs=0.01)


def test_a_longer_choice_can_beat_the_one_that_begins_it(rig):
    found = scripted(rig, {"Cat and dog.": 0.7, "Cat.": 0.3}, ["cat", "cat and dog"])
    assert [*found.values()] == pytest.approx([0.3, 0.7], abs=0.01)


def test_a_choice_inside_a_sentence_or_behind_another_word_counts(rig):
    choices = ["Cat", "Dog", "Other"]
    assert scripted(rig, {"It is a cat.": 1}, choices, {"cat"}) == near(Cat=1, Dog=0, Other=0)
    replies = {"It is a poodle.": 0.98, "It is a dog.": 0.02}
    assert scripted(rig, replies, choices, {"dog"}) == near(Cat=0, Dog=1, Other=0)


def test_a_choice_that_the_sentence_denies_does_not_count(rig):
    assert scripted(rig, {"No cat, a dog.": 1}, ["Cat", "Dog"], {"dog"}) == near(Cat=0, Dog=1)


@pytest.mark.parametrize(("name", "fields"), [("Other", {}), ("NONE", {}), ("Misc", {"other": "Misc"})])
def test_what_no_choice_covers_goes_to_other(rig, name, fields):
    found = scripted(rig, {"It is a lamp.": 0.99, "Cat.": 0.01}, ["Cat", name, "Dog"], **fields)
    assert found == near(Cat=0.01, Dog=0, **{name: 0.99})


def test_without_other_a_choice_that_the_model_did_not_want_is_not_certain(rig):
    assert scripted(rig, {"It is a lamp.": 0.99, "Cat.": 0.01}, ["Cat", "Dog"]) == near(Cat=0.01, Dog=0)


def test_other_must_be_a_choice(rig):
    with pytest.raises(RequestError, match="other must be one of the choices"):
        rig.prepare(classify("What?", choices=["a", "b"], other="c"))


def test_chunked_and_crowded_equals_alone(new_rig, alone):
    bodies = [classify(image(seed, detail="low"), "What?", choices=["a", "bc", "other"]) for seed in range(4)]
    assert_same(new_rig(chunk_tokens=7, kv_cache_bytes=6 * BLOCK_BYTES).together(*bodies), alone(*bodies))
