"""vLLM takes what /v1/encode returns in place of a picture or a video, and answers as we do."""

import base64
import io
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.clips import clip_bytes, footage, video
from tests.support.random_qwen import TEMPLATE, write_qwen2_5_vl, write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import chat, drawing, encode, image, numbers

pytestmark = pytest.mark.vllm

PYTHON = Path(__file__).parents[2] / "build" / "vllm" / "bin" / "python"
VARIABLES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
VARIABLES |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TOLERANCE = 0.002
# Since transformers 5.10, vLLM keeps a pair of markers around all of a Qwen3-VL video. This gives our prompt them too.
MARKED_VIDEOS = TEMPLATE.replace(
    "{{ part.text", "{{ '<|vision_start|>' if part.type == 'video' }}{{ part.text"
).replace("|>' }}{% endfor %}", "|>' }}{{ '<|vision_end|>' if part.type == 'video' }}{% endfor %}")


def as_embeds(rig, part):
    """The part that a client of vLLM sends, with the embedding, grid and timestamps as the route gave them."""
    if isinstance(part, str):
        return part
    [item] = json.loads(json.dumps(rig.answer(encode(part))))["data"]
    kind = part["type"].replace("_url", "_embeds")
    others = {name: item[name] for name in item.keys() - {"index", "hash", "size", "embedding"}}
    if "second_per_grid_ts" in others:  # vLLM takes this one only as a tensor.
        np.save(file := io.BytesIO(), others["second_per_grid_ts"])
        others["second_per_grid_ts"] = base64.b64encode(file.getvalue()).decode()
    return {"type": kind, kind: {kind: item["embedding"], **others}}


def vllm_answers(model, architecture, bodies, folder):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    (folder / "chats.json").write_text(json.dumps(bodies))
    command = [PYTHON, Path(__file__).with_name("chat_with_embeds.py"), model, "chats.json", "answers.json"]
    subprocess.run(command, cwd=folder, env=os.environ | VARIABLES, check=True, timeout=900)
    return json.loads((folder / "answers.json").read_text())


@pytest.mark.parametrize(
    ("write", "architecture", "our_template"),
    [
        (write_qwen3_vl, "Qwen3VLForConditionalGeneration", MARKED_VIDEOS),
        (write_qwen2_5_vl, "Qwen2_5_VLForConditionalGeneration", TEMPLATE),
    ],
    ids=["qwen3", "qwen2_5"],
)
def test_vllm_answers_from_our_encodings_as_we_do_from_the_files(tmp_path, write, architecture, our_template):
    (template := tmp_path / "template.jinja").write_text(our_template)
    rig = Rig(model := write(tmp_path / "model"), kv_cache_bytes=64 << 20, chat_template=template)
    wide, tall = image(drawing(1, (320, 200))), image(drawing(2, (150, 330)))
    prompts = [[wide, "What is it?"], [image(drawing(3, (320, 200))), "What is it?"], ["Compare", tall, "with", wide]]
    prompts += [[video(clip_bytes(footage(4, (128, 96)), rate=1), fps=1), "What happens?"]]
    fields = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    ours = [rig.answer(chat(*parts, **fields)) for parts in prompts]
    bodies = [chat(*(as_embeds(rig, part) for part in parts), **fields) for parts in prompts]

    answers = vllm_answers(model, architecture, bodies, tmp_path)

    for answer, wanted in zip(answers, ours, strict=True):
        gap = np.abs(np.ravel(answer["logprobs"]) - numbers(wanted)).max()
        print(f"{architecture}: {len(answer['prompt'])} prompt tokens, log-probabilities within {gap:.1e}")
        assert answer["prompt"] == wanted["prompt_token_ids"]
        spelt = [list(rig.model.tokenizer.token_bytes(token_id)) for token_id in answer["tokens"]]
        assert spelt == [token["bytes"] for token in wanted["choices"][0]["logprobs"]["content"]]
        assert gap < TOLERANCE
    # The first two differ only in their picture, so the agreement does rest on the embeddings.
    assert np.abs(np.subtract(answers[0]["logprobs"][0], answers[1]["logprobs"][0])).max() > 10 * TOLERANCE
