"""Writes what transformers answers, in float32, to the cases. Run it with `make parity-answers`."""

import base64
import io
import json
import tempfile
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.parity.cases import cases
from tests.support.samples import REAL_MODEL
from tests.support.tiny_model import write_tiny_model


def inputs_for(processor, body, reply=None, ask=True):
    pictures, talk = [], []
    for message in body["messages"]:
        urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
        pictures += [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        talk.append(message | {"content": [p if "text" in p else {"type": "image"} for p in message["content"]]})
    if reply:
        talk.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
    text = processor.apply_chat_template(talk, add_generation_prompt=ask and not reply)
    text = text.rpartition("<end_of_utterance>")[0] if reply else text
    return processor(text=text, images=pictures or None, return_tensors="pt", **body.get("mm_processor_kwargs", {}))


def answer(model, processor, body):
    is_chat = "max_tokens" in body or "structured_outputs" in body
    inputs = inputs_for(processor, body, ask=is_chat)
    prompt = inputs["input_ids"][0].tolist()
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
        steps = model.generate(**inputs, do_sample=False, **options).logits
        values = [value for step in steps for value in step[0].log_softmax(-1).topk(5).values.tolist()]
    return {"prompt_token_ids": prompt, "numbers": [round(value, 5) for value in values]}


def regenerate(name, source):
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    # Put together by hand, since AutoProcessor cannot find the Pillow image processor without torchvision.
    options = Idefics3Processor.get_processor_dict(source)[0]
    parts = Idefics3ImageProcessorPil.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    processor = Idefics3Processor(*parts, options["image_seq_len"], options["chat_template"])
    bodies = cases(processor.image_processor.max_image_size["longest_edge"])
    rows = [{"case": case, **answer(model, processor, body)} for case, body in bodies.items()]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        regenerate("tiny", write_tiny_model(Path(folder)))
        regenerate("smolvlm-256m", REAL_MODEL)
