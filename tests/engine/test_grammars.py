"""Answers that keep to a schema or a regex."""

import json
import random
import re
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce

import jsonschema
import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.engine import grammars
from tests.support.samples import assert_same, chat, choose, image, words

RECORD = {
    "type": "object",
    "properties": {"category_of_the_product": {"enum": ["toy", "tool"]}, "is_on_sale_today": {"type": "boolean"}},
    "required": ["category_of_the_product", "is_on_sale_today"],
    "additionalProperties": False,
}
LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -20, "maximum": 300},
    {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25},
    {"type": "string", "maxLength": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
    {"type": "string", "format": "date"},
    {"enum": ["é", 'a "b"', "<end_of_utterance>", 7]},
    {"$ref": "#/$defs/point"},
]


def typed(schema, *parts, **fields):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
    return chat(*parts or ["Fill it in."], **{"max_tokens": 120, "response_format": form} | fields)


def random_schema(dice, depth=2):
    kind = dice.choice(["object", "object", "array", "anyOf", "leaf"]) if depth else "leaf"
    inner = [random_schema(dice, dice.randrange(depth)) for _ in range(dice.randint(1, 3) if depth else 0)]
    if kind == "object":
        properties = dict(zip(["name", "größe", "a/b"], inner, strict=False))
        required = [name for name in properties if dice.random() < 0.7]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    if kind == "array":
        return {"type": "array", "items": inner[0], "minItems": dice.randint(0, 2), "maxItems": 3}
    return {"anyOf": inner} if kind == "anyOf" else dice.choice(LEAVES)


def test_of_200_seeded_answers_each_that_stops_validates(new_rig):
    dice, point = (
        random.Random(0),
        {"type": "array", "prefixItems": [{"const": 0}, {"type": "boolean"}], "items": False},
    )
    schemas = [random_schema(dice) | {"$defs": {"point": point}} for _ in range(200)]
    plain = {"logprobs": False, "top_logprobs": 0, "temperature": 1}
    bodies = [typed(schema, seed=seed, **plain) for seed, schema in enumerate(schemas)]
    answers = [words(response)[0] for response in new_rig(kv_cache_bytes="16MB").together(*bodies)]
    for schema, (text, reason) in zip(schemas, answers, strict=True):
        if reason == "stop":
            jsonschema.validate(json.loads(text), schema)
    assert sum(reason == "stop" for _, reason in answers) > 190 and len(set(answers)) > 100


@pytest.mark.parametrize("chunk_tokens", [3, 1024])
def test_packed_with_other_requests_and_in_chunks_equals_alone(new_rig, alone, chunk_tokens):
    bodies = [typed(RECORD, image(1)), chat(image(1)), typed(RECORD, max_tokens=9), choose("A", choices=["ab", "cd"])]
    bodies.append(chat("Hi", max_tokens=30, guided_regex="[a-c]{2}, and then [0-9]{2} more"))
    assert_same(new_rig(chunk_tokens=chunk_tokens).together(*bodies), alone(*bodies))


def test_forced_tokens_take_no_steps_of_their_own_and_score_as_if_they_had(rig, monkeypatch):
    calls, forward = [], rig.engine.language_model.forward
    monkeypatch.setattr(rig.engine.language_model, "forward", lambda *given: calls.append(1) or forward(*given))
    quick = rig.answer(typed(RECORD, logprobs=False, top_logprobs=0))
    assert len(calls) <= 4 and quick["usage"]["completion_tokens"] > 55
    scored = rig.answer(typed(RECORD))
    monkeypatch.setattr(grammars.Matcher, "forced", lambda _: [])
    assert_same([scored], [rig.answer(typed(RECORD))])
    assert words(quick) == words(scored) and len(calls) > 55


def test_every_spelling_gives_one_answer_and_compiles_once(rig, monkeypatch):
    compiled, compile = [], grammars.Grammars._compile
    monkeypatch.setattr(grammars.Grammars, "_compile", lambda *given: compiled.append(1) or compile(*given))
    others = [{"structured_outputs": {"json": RECORD}}, {"guided_json": RECORD}, {"guided_json": json.dumps(RECORD)}]
    first, *rest = rig.together(typed(RECORD), *(chat("Fill it in.", max_tokens=120, **fields) for fields in others))
    assert_same(rest, [first] * 3)
    assert len(compiled) == 1


@pytest.mark.parametrize("regex", [r"\d{3}/\d\d", "^(yes|no)$", "(?i)ab|c", " [äö]\n<image>", "x{0}"])
def test_an_answer_matches_its_regex(rig, regex):
    for text, reason in words(rig.answer(chat("Hi", max_tokens=20, guided_regex=regex, n=3, temperature=2, seed=0))):
        assert reason == "stop" and re.fullmatch(regex, text, re.ASCII), text


def test_json_object_gives_an_object(rig):
    body = chat("Hi", max_tokens=20, response_format={"type": "json_object"}, logit_bias={str(ord("}")): 100})
    assert words(rig.answer(body)) == [("{}", "stop")]


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"guided_json": {"$ref": "http://127.0.0.1:9/schema"}}, "127.0.0.1"),
        ({"guided_json": {"enum": list(range(30_000))}}, "limit is 100000"),
        ({"guided_json": {"items": {"pattern": "a?" * 3000}}}, "limit is 4096"),
        ({"guided_json": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "limit is 1000"),
        ({"guided_regex": "a?" * 3000}, "limit is 4096"),
        ({"guided_json": "{"}, "structured_outputs.json"),
        ({"guided_regex": "(a"}, "structured_outputs.regex"),
        ({"guided_regex": r"(a)\1"}, "structured_outputs.regex"),
    ],
)
def test_a_grammar_that_cannot_be_kept_is_a_400_before_any_worker_sees_it(rig, fields, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        rig.prepare(chat("Hi", **fields))
    assert refusal.value.status == 400


def test_a_grammar_that_is_slow_to_compile_or_fails_halfway_holds_up_no_other_request(rig, alone, monkeypatch):
    compiling, other = Future(), chat("Other")
    monkeypatch.setattr(grammars.Grammars, "compile", lambda *_: compiling)
    [waiting] = rig.start(typed(RECORD))
    assert_same([rig.answer(other)], alone(other))
    beside = rig.start(other)
    compiling.set_exception(RequestError("too complex"))
    assert_same(rig.finish(beside), alone(other))
    assert str(waiting.exception()) == "too complex"


def chain_of_references(links, wrap):
    schemas = {f"{link}": wrap({"$ref": f"#/$defs/{link + 1}"}) for link in range(links)}
    return {"$ref": "#/$defs/0", "$defs": schemas | {f"{links}": {"type": "integer"}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": chain_of_references(2900, lambda inner: inner)},
        {"guided_json": chain_of_references(1800, lambda inner: {"allOf": [inner]})},
        {"guided_json": chain_of_references(80, lambda inner: reduce(lambda s, _: {"items": s}, range(100), inner))},
        {"guided_json": {"type": "object", "properties": dict.fromkeys(map(str, range(1000)), True)}},
        {"guided_regex": "a?" * 2048},
        {"guided_regex": "(" * 2000 + "a" + ")" * 2000},
    ],
)
def test_the_deepest_grammars_within_the_limit_are_answered_or_refused(rig, fields):
    try:
        assert rig.answer(chat("Hi", **fields))["choices"]
    except RequestError as refusal:
        assert refusal.status == 400 and "the limit is" not in refusal.message


LOOKAHEAD = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # as pydantic describes a Decimal
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


@pytest.mark.parametrize("name", ["path", "binary", "password", "uri-reference"])
def test_an_unknown_format_is_ignored_and_a_known_one_beside_it_is_kept(rig, name):
    fields = {"format": {"type": "string", "format": name, "maxLength": 3}, "day": {"type": "string", "format": "date"}}
    fields["fixed"] = {"const": {"format": name}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    answer = json.loads(words(rig.answer(typed(schema)))[0][0])
    jsonschema.validate(answer, schema)
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", answer["day"])


def test_a_branch_that_cannot_be_enforced_is_left_out_unless_only_null_remains(rig):
    schema = {"anyOf": [{"$ref": "#/$defs/price"}], "$defs": {"price": {"anyOf": [DIGIT, LOOKAHEAD]}}}
    assert json.loads(words(rig.answer(typed(schema)))[0][0]) in range(10)
    with pytest.raises(RequestError, match="response_format is not supported"):
        rig.prepare(typed({"anyOf": [LOOKAHEAD, {"type": "null"}]}))


def test_callers_that_come_at_once_share_one_thread_with_the_large_stack(monkeypatch):
    def slow_stack_size(size_bytes):
        time.sleep(0.02)
        return stack_size(size_bytes)

    stack_size = threading.stack_size
    monkeypatch.setattr(threading, "stack_size", slow_stack_size)
    grammars._start_compiler.cache_clear()
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: grammars._compiler(), range(4)))) == 1
    assert stack_size() == 0
