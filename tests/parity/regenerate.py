"""Writes what transformers answers, in float32, to the cases. Run it with `make parity-answers`."""

import base64
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, BaseVideoProcessor

from tests.parity.cases import SUITES, suite


def opened(source):
    return io.BytesIO(base64.b64decode(source["url"].partition(",")[2]))


def resize_with_pillow(_, image, size, resample, **__):
    """transformers can do so for pictures only, and PyTorch rounds some pixels otherwise."""
    frames = image.flatten(0, -4).permute(0, 2, 3, 1).numpy()
    resized = np.stack([Image.fromarray(frame).resize((size.width, size.height), resample) for frame in frames])
    return torch.from_numpy(resized).permute(0, 3, 1, 2).unflatten(0, image.shape[:-3]).contiguous()


def video_inputs(processor, sources):
    with_all_frames = [[frame.to_ndarray(format="rgb24") for frame in av.open(opened(s)).decode()] for s in sources]
    metadata = [
        dict(total_num_frames=count, fps=s["fps"], duration=count / s["fps"], frames_indices=[*range(count)])
        for s, count in zip(sources, map(len, with_all_frames), strict=True)
    ]
    inputs = dict(videos=[*map(np.stack, with_all_frames)], video_metadata=metadata, do_sample_frames=False)
    # transformers overwrites SmolVLM2's published video_size with the size for pictures.
    is_smolvlm = "SmolVLM" in type(processor).__name__
    return inputs | ({"size": processor.video_processor.max_image_size} if is_smolvlm else {})


def inputs_for(processor, body, reply=None, ask=True):
    talk = [
        message | {"content": [p if "text" in p else {"type": p["type"][:5]} for p in message["content"]]}
        for message in body["messages"]
    ]
    if reply:
        talk.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
    text = processor.apply_chat_template(talk, add_generation_prompt=ask and not reply, enable_thinking=False)
    text = re.sub(r"(<end_of_utterance>|<\|im_end\|>|<\|end_of_text\|>)\n$", "", text) if reply else text
    parts = [part for message in body["messages"] for part in message["content"]]
    pictures = [Image.open(opened(part["image_url"])) for part in parts if "image_url" in part]
    videos = [part["video_url"] for part in parts if "video_url" in part]
    options = body.get("mm_processor_kwargs", {}) | (video_inputs(processor, videos) if videos else {})
    if any(part["image_url"].get("detail") == "low" for part in parts if "image_url" in part):
        options["do_image_splitting"] = False
    return processor(text=text, images=pictures or None, return_tensors="pt", **options)


def answer(model, processor, body):
    is_chat = "max_tokens" in body or "structured_outputs" in body
    inputs = inputs_for(processor, body, ask=is_chat)
    prompt = inputs["input_ids"][0].tolist()
    words = {}
    if not is_chat:
        values = torch.nn.functional.normalize(model.model(**inputs).last_hidden_state[0, -1], dim=0).tolist()
    elif "structured_outputs" in body:
        values = []
        for choice in body["structured_outputs"]["choice"]:
            written = inputs_for(processor, body, reply=choice)
            logprobs = model(**written).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            values.append(logprobs.gather(1, written["input_ids"][0, len(prompt) :, None]).sum().item())
    else:
        options = dict(max_new_tokens=body["max_tokens"], output_logits=True, return_dict_in_generate=True)
        written = model.generate(**inputs, do_sample=False, use_cache=True, **options)
        values = [value for step in written.logits for value in step[0].log_softmax(-1).topk(5).values.tolist()]
        if body.get("skip_special_tokens") is False:
            text, end = processor.decode(written.sequences[0, len(prompt) :]), processor.tokenizer.eos_token
            words = {"text": text.removesuffix(end), "finish_reason": "stop" if text.endswith(end) else "length"}
    return {"prompt_token_ids": prompt, "numbers": [round(value, 5) for value in values]} | words


def regenerate(name, folder):
    source, bodies = suite(name, folder)
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(source)
    processor.image_processor = AutoImageProcessor.from_pretrained(source, backend="pil")
    rows = [{"case": case, **answer(model, processor, body)} for case, body in bodies.items()]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    BaseVideoProcessor.resize = resize_with_pillow
    for name in sys.argv[1:] or SUITES:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            regenerate(name, Path(folder))
