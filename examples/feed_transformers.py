"""Answers with transformers from an export, and never runs its vision encoder.

python examples/feed_transformers.py EXPORT.safetensors PICTURE QUESTION

PICTURE is the path that names its tensor, so run this in the folder where you ran `cache export`.
"""

import sys

import torch
from PIL import Image, ImageOps
from safetensors import safe_open
from transformers import AutoModelForImageTextToText, AutoProcessor

export_path, picture, question = sys.argv[1:]
with safe_open(export_path, "pt") as export:
    about, features = export.metadata(), export.get_tensor(picture)  # [tokens, hidden]
model = AutoModelForImageTextToText.from_pretrained(about["model"], dtype=torch.float32)
processor = AutoProcessor.from_pretrained(about["model"])

# The processor needs the picture only to lay out the prompt's tokens.
messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
token_ids = processor(
    text=processor.apply_chat_template(messages, add_generation_prompt=True),
    images=[ImageOps.exif_transpose(Image.open(picture))],
    do_image_splitting=about["detail"] == "high",
    return_tensors="pt",
)["input_ids"]

with torch.no_grad():
    inputs_embeds = model.get_input_embeddings()(token_ids)
    inputs_embeds[token_ids == model.config.image_token_id] = features
    mask = torch.ones_like(token_ids)
    reply = model.generate(inputs_embeds=inputs_embeds, attention_mask=mask, do_sample=False, max_new_tokens=256)
print(processor.decode(reply[0], skip_special_tokens=True).strip())
