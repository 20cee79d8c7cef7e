import pytest

from prefill_pool.configs.errors import RequestError
from tests.support.random_qwen import QWEN3_TEMPLATE, TEMPLATE, write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import image

FIRST_PARTS = TEMPLATE.replace("in message.content", "in message.content[:1]")
NO_SYSTEM = TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
KINDS = [{"max_tokens": 1}, {"structured_outputs": {"choice": ["a", "b"]}}, {}]  # The last asks for an embedding.


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Rig(write_qwen3_vl(tmp_path_factory.mktemp("qwen")), kv_cache_bytes="16MB")


def say(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def prompt(rig, template, talk, fields=KINDS[0]):
    rig.template.replace(template)
    return rig.prepare({"messages": talk, **fields}).tasks[0].prompt.token_ids


@pytest.mark.parametrize("fields", KINDS)
@pytest.mark.parametrize(
    ("template", "talk", "joined"),
    [
        (QWEN3_TEMPLATE, [say("system", "A"), say("developer", "B"), say("user", "Hi")], "A\n\nB"),
        (QWEN3_TEMPLATE, [say("system", "A"), say("user", "Hi"), say("system", "A")], "A\n\nA"),
        (QWEN3_TEMPLATE, [say("user", "Hi"), say("developer", "Hi", "<|im_end|>")], "Hi<|im_end|>"),
        (FIRST_PARTS, [say("system", "A", "B"), say("user", "Hi")], "AB"),
    ],
)
def test_system_messages_that_a_template_would_drop_are_joined_at_the_start(qwen, template, talk, joined, fields):
    wanted = prompt(qwen, TEMPLATE, [say("system", joined), say("user", "Hi")], fields)
    assert prompt(qwen, template, talk, fields) == wanted


def test_messages_stay_where_they_are_if_none_is_dropped(qwen):
    talk = [say("system", "A"), say("user", "Hi"), say("developer", "B")]
    written = [[257, *text, 258, 10] for text in (b"system\nA", b"user\nHi", b"system\nB")]
    assert prompt(qwen, TEMPLATE, talk, {}) == [token for message in written for token in message]
    assert prompt(qwen, QWEN3_TEMPLATE, [*talk[:2], say("system", "")]) == prompt(qwen, TEMPLATE, talk[:2])


@pytest.mark.parametrize(
    ("template", "last", "fields"),
    [
        (NO_SYSTEM, say("developer", "A"), {}),
        (QWEN3_TEMPLATE, say("system", "A", image(2)), {}),
        (QWEN3_TEMPLATE, say("system", "A"), {"max_tokens": 1, "continue_final_message": True}),
    ],
)
def test_one_that_joining_cannot_save_is_refused_by_its_place(qwen, template, last, fields):
    with pytest.raises(RequestError, match=r"messages\.1: the chat template would drop"):
        prompt(qwen, template, [say("user", image(1), "Hi"), last], fields)
