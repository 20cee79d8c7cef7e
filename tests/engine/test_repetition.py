"""Stopping an answer that has fallen into a loop."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_pool.configs.errors import RequestError
from prefill_pool.engine.repetition import RepetitionDetector
from prefill_pool.engine.tasks import Repetition
from tests.support.samples import chat, words

PAGES = Repetition(512, 1, 8, doctags=True)
HEAD = "<doctag><title><loc_1><loc_2><loc_3><loc_4>Report</title>\n"
# granite-docling spells a location in several tokens, and SmolDocling in one.
SPLITTERS = [r"</?(?!loc)\w+>|><(?=loc)|\d{1,3}| ?[a-zA-Z]+| ?\.|.|\n", r"</?\w+>|\d| ?[a-zA-Z]+| ?\.|.|\n"]


def first_loop(rule, tokens):
    """How many tokens it took, and how many came before the repeats."""
    detector = RepetitionDetector(rule)
    found = ((count, detector.add(token.encode())) for count, token in enumerate(tokens, 1))
    return next(((count, kept) for count, kept in found if kept is not None), None)


def element(tag, line, text):
    return f"<{tag}><loc_40><loc_{line * 7 % 500}><loc_460><loc_{(line * 7 + 6) % 500}>{text}</{tag}>\n"


def labels(count, text="Ann Lee, 4 Mill Road"):
    corners = ((place % 5 * 100, place // 5 * 12) for place in range(count))
    return "".join(f"<text><loc_{x}><loc_{y}><loc_{x + 100}><loc_{y + 12}>{text}</text>\n" for x, y in corners)


def table(cell, columns, rows):
    return element("otsl", 0, f"{cell * columns}<nl>" * rows)


@settings(derandomize=True, max_examples=200)
@given(st.text("ab", max_size=40), st.integers(1, 4), st.integers(0, 3), st.integers(2, 4))
def test_a_loop_is_the_first_end_that_holds_enough_copies_of_a_pattern(text, shortest, more, count):
    ends = (text[:end] for end in range(1, len(text) + 1))
    sizes = range(shortest, shortest + more + 1)
    loops = ((end, size) for end in ends for size in sizes if len(end) >= size and end.endswith(end[-size:] * count))
    expected = next(((len(end), len(end) - size * (count - 1)) for end, size in loops), None)
    assert first_loop(Repetition(shortest + more, shortest, count), text) == expected


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize(
    "loop, copied",
    [
        ("".join(element("text", line, "The same again.") for line in range(300)), "The same again"),
        ("".join(element("picture", line, "") for line in range(300)), "<picture>"),
        ("<text>" + " over and over" * 900, " over and over"),
        (table("<ecel>", 3000, 1), "<ecel>"),
        (table("<fcel>0", 5, 300), "<nl>"),
    ],
    ids=["elements", "pictures", "words", "cells", "rows"],
)
def test_a_page_in_a_loop_is_stopped_and_one_copy_kept_though_its_locations_change(splitter, loop, copied):
    tokens = re.findall(splitter, HEAD + loop)
    taken, kept = first_loop(PAGES, tokens)
    text = "".join(tokens[:kept])
    assert taken < 0.6 * len(tokens) and text.startswith(HEAD) and text.count(copied) == 1


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize(
    "page",
    [
        table("<ecel>", 32, 70),
        table("<fcel>0.00", 12, 80),
        table("<fcel>The same long remark stands in every cell of this row", 60, 1),
        "".join(element("text", line, f"Chapter {line}{' .' * 150} {line}") for line in range(40)),
        "".join(element("text", line, " ." * 80) for line in range(40)),
        "".join(element("picture", line, "") for line in range(80)),
        labels(65),
        f"<form><loc_0><loc_0><loc_499><loc_499>{labels(190)}</form>",
    ],
    ids=[
        "empty cells",
        "equal cells",
        "equal remarks",
        "contents",
        "lines to write on",
        "contact sheet",
        "labels",
        "form",
    ],
)
def test_a_real_page_that_repeats_itself_is_not_stopped(splitter, page):
    assert first_loop(PAGES, re.findall(splitter, HEAD + page)) is None


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize("places", [1, 3])
def test_labels_that_come_again_in_the_same_places_are_a_loop(splitter, places):
    tokens = re.findall(splitter, HEAD + labels(places) * 90)
    taken, _ = first_loop(PAGES, tokens)
    assert "".join(tokens[:taken]).count("Ann") < 40


def test_a_stopped_answer_is_the_beginning_of_the_unstopped_one(rig):
    body = chat("Hi", max_tokens=30, logit_bias={"97": 100})
    watched = body | {"repetition_detection": {"max_pattern_size": 3, "min_count": 5}}
    whole, stopped, late = rig.together(body, watched, watched | {"min_tokens": 9})
    assert words(whole) == [("a" * 30, "length")] and "repeats_from" not in whole["choices"][0]
    assert words(stopped) == [("a" * 5, "repetition")] and words(late) == [("a" * 9, "repetition")]
    assert stopped["choices"][0]["repeats_from"] == late["choices"][0]["repeats_from"] == 1


def test_only_a_detection_that_is_on_enters_the_fingerprint(rig):
    on = {"max_pattern_size": 3, "min_count": 5}
    rules = [None, {"max_pattern_size": 0}, on, on | {"min_count": 6}, on | {"doctags": True}]
    plain, off, *others = (rig.prepare(chat("Hi", repetition_detection=rule)).fingerprint for rule in rules)
    assert plain == off and len({plain, *others}) == 4


@pytest.mark.parametrize(
    "rule, others, cause",
    [
        ({"max_pattern_size": 3}, {}, "min_count"),
        ({"max_pattern_size": 3, "min_pattern_size": 4, "min_count": 2}, {}, "min_pattern_size"),
        ({"max_pattern_size": 10**9, "min_count": 2}, {}, "4096"),
        ({"doctags": True}, {}, "doctags needs"),
        ({"max_pattern_size": 3, "min_count": 2}, {"guided_regex": "a+"}, "a schema or regex"),
    ],
)
def test_a_detection_that_cannot_work_is_refused(rig, rule, others, cause):
    with pytest.raises(RequestError, match=cause):
        rig.prepare(chat("Hi", repetition_detection=rule, **others))
