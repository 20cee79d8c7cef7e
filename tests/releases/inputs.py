"""What a release is given to make its sample. Tests read the sample's own copies, so only the models must stay."""

from functools import partial

from blake3 import blake3
from safetensors import deserialize

from tests.support.clips import LOSSLESS, clip_bytes, footage, video
from tests.support.random_qwen import write_qwen2_5_vl, write_qwen3_vl
from tests.support.samples import chat, choose, image, messages, write_batch, write_pictures
from tests.support.tiny_model import write_tiny_model

OTHER_MODELS = {
    "tiny-video": partial(write_tiny_model, takes_video=True),
    "tiny-qwen2.5-vl": write_qwen2_5_vl,
    "tiny-qwen3-vl": write_qwen3_vl,
}
MODELS = {"tiny": write_tiny_model} | OTHER_MODELS

_SETTINGS = """\
precision = "f32"
kv_cache_bytes = "64MiB"
state_dir = "state"
file_lifetime_s = 3_000_000_000  # so that the sample's uploads never expire
"""
# Only ever read, and never run. No value is the default.
_EVERY_SETTING = """\
model = "sample/tiny"
chat_template = "chat.jinja"
detail = "low"
weights = "int8"
address = "127.0.0.1:6380"
pool = "night"
workers = 3
min_workers = 2
max_workers = 5
scale_down_after_s = 1.5
step_timeout_s = 20
device = "gpu.1"
encoder_device = "npu"
attention = "plain"
precision = "f16"
mixed_precision = true
verbose = true
chunk_tokens = 256
max_running = 8
kv_cache_bytes = "1GiB"
memory_cache_bytes = "64MB"
prefix_cache = false
redis = "redis://127.0.0.1:6381/2"
redis_kv_bytes = 0
private_redis_bytes = 1000000
cache_dir = "cache"
disk_cache_bytes = "2GB"
host = "localhost"
port = 8001
api_key = "not-a-secret"
state_dir = "state"
media_folders = ["pictures"]
media_hosts = ["LOCALHOST"]
max_request_bytes = "1MiB"
max_upload_bytes = "2MiB"
max_queued_requests = 7
max_queued_batches = 9
max_jobs = 2
file_lifetime_s = 60
revision = "main"
served_model_name = "tiny"
in_process = false
start_timeout_s = 30
body_timeout_s = 5
redis_lifetime_s = 3600
media_prefixes = ["s3://bucket/public"]
"""
_QUESTIONS = """\
[[question]]
text = "Quelle couleur, à peu près ?"
choices = ["Red", "Dark blue", 7]

[[question]]
text = "Describe it."
max_tokens = 4
"""
CONVERTING = ["pictures", "--output=converted", "--to=doctags", "--max-tokens=4", "--config=settings.toml"]
AGREEING = ["rows.csv", "{n}?", "--choices=a,b", "--agree=0.5", "--output=agreed.csv", "--config=settings.toml"]
WIDE = ["pictures", "--questions=questions.toml", "--wide", "--scores", "--config=settings.toml"]
TO_BUCKET = ["with-pictures.jsonl", "--output=s3://bucket/out.jsonl", "--config=settings.toml", "--in-process"]


def write_inputs(folder):
    write_pictures(folder / "pictures", "a.png", "more/b.png")
    (folder / "clip.mkv").write_bytes(clip_bytes(footage(2, (16, 12)), **LOSSLESS))
    for name, text in [("settings", _SETTINGS), ("every-setting", _EVERY_SETTING), ("questions", _QUESTIONS)]:
        (folder / f"{name}.toml").write_text(text, encoding="utf-8")

    whole, small = image("pictures/a.png"), image("pictures/more/b.png", detail="low")
    brief = partial(chat, max_tokens=2, top_logprobs=2)
    kinds_of_request = [
        brief(whole, "What?"),
        choose(small, "Red?", choices=["Yes", "No", "1", "10"]),
        {"messages": messages(small, "In a word:")},
        {"input": ["one", "twö"]},
        brief("Hi", max_tokens=-1),  # fails
        brief("Hi", temperature=0.7, top_p=0.9, seed=3, stop=["\n"], return_token_ids=True),
        brief(small, "What?", cache_salt="tenant"),
    ]
    write_batch(folder / "batch.jsonl", [*kinds_of_request, brief(whole, "Why?"), brief(small, "Why?")])
    write_batch(folder / "with-video.jsonl", [brief(whole, small, "What?"), brief(video("clip.mkv"), "What?")])
    write_batch(folder / "finished.jsonl", [brief(small, "What?"), brief("Hi", max_tokens=-1)])
    write_batch(folder / "with-pictures.jsonl", [brief(small, "What?"), brief(small, "Who?")])
    # Neither has a limit. The first ends by itself, and the second would go on.
    endless = {"messages": messages(small, "Tell all."), "max_tokens": None, "temperature": 1, "seed": 1}
    write_batch(folder / "open-ended.jsonl", [endless | {"logit_bias": {257: bias}} for bias in (5, -100)])
    # The long answer leaves time to catch the server between two rows.
    lines = [brief(small, "Who?"), brief("Hi"), brief(small, "Tell all.", max_tokens=200)]
    write_batch(folder / "unfinished.jsonl", lines)


def model_digest(folder):
    """Of the tensors and every other file, and not of the order in which safetensors happens to write a header."""
    hasher = blake3()
    for path in sorted(folder.iterdir()):
        hasher.update(path.name.encode())
        if path.suffix != ".safetensors":
            hasher.update(path.read_bytes())
            continue
        for name, tensor in sorted(deserialize(path.read_bytes())):
            hasher.update(f"{name} {tensor['dtype']} {tensor['shape']}".encode() + bytes(tensor["data"]))
    return hasher.hexdigest()
