from functools import partial

import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.media import videos
from tests.support.clips import LOSSLESS, clip_bytes, footage, video
from tests.support.random_qwen import write_qwen2_5_vl, write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import assert_same, chat, differ, encoded
from tests.support.tiny_model import write_tiny_model

# With the frame rate at which a second is one tile: Qwen's tiles are pairs of frames.
FAMILIES = {
    "smolvlm2": (partial(write_tiny_model, takes_video=True), 1),
    "qwen2.5-vl": (write_qwen2_5_vl, 2),
    "qwen3-vl": (write_qwen3_vl, 2),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    write, fps = FAMILIES[request.param]
    return partial(Rig, write(tmp_path_factory.mktemp("model")), kv_cache_bytes="32MB"), partial(video, fps=fps)


def test_two_more_seconds_of_the_same_footage_encode_two_tiles(family):
    new_rig, part = family
    short, long = (chat(part(clip_bytes(footage(count), 30, **LOSSLESS)), "What happens?") for count in (300, 360))
    first = new_rig()
    assert encoded(first.answer(short)) == 10
    second = new_rig(first.redis).answer(long)
    assert encoded(second) == 2
    assert_same([second], [new_rig().answer(long)])


def test_a_still_scene_is_encoded_once(family):
    new_rig, part = family
    response = new_rig().answer(chat(part(footage(1) * 6), "What happens?"))
    assert (response["prefill_pool"]["items"][0]["tiles"], encoded(response)) == (6, 1)


def test_a_second_question_decodes_nothing(family, monkeypatch):
    new_rig, part = family
    rig, clip = new_rig(), part(footage(4))
    rig.answer(chat(clip, "What happens?"))
    monkeypatch.setattr(videos.av, "open", None)
    assert not encoded(rig.answer(chat("Look again: ", clip, "And why?")))


def test_order_and_sampling_decide_the_answer_whatever_is_cached(family):
    new_rig, part = family
    clips = [part(footage(4)), part(footage(4)[::-1]), part(footage(4), max_frames=2), video(footage(4), fps=0.5)]
    bodies, rig = [chat(clip, "What happens?") for clip in clips], new_rig()
    warm = [rig.answer(body) for body in bodies]
    assert differ(warm[0], warm[1]) and differ(warm[0], warm[2])
    assert_same(warm, [rig.answer(body | {"cache_salt": str(index)}) for index, body in enumerate(bodies)])


def test_a_model_without_video_says_so(rig):
    with pytest.raises(RequestError, match="this model does not take video"):
        rig.answer(chat(video(footage(2)), "What happens?"))
