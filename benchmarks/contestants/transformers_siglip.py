"""transformers' SigLIP as a contestant. It takes a model and a dtype, and answers JSON lines of photos or texts."""

import json
import os
import sys

import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

BATCH = 16


def embed(photos=(), texts=()):
    if texts:
        return model.get_text_features(**processor(text=texts, padding="max_length", max_length=64, **TENSORS))
    pixels = processor(images=[Image.open(photo).convert("RGB") for photo in photos], **TENSORS)
    return model.get_image_features(**pixels.to(model.dtype))


if __name__ == "__main__":
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    TENSORS, (name, dtype) = {"return_tensors": "pt"}, sys.argv[1:]
    model, processor = AutoModel.from_pretrained(name, dtype=dtype), AutoProcessor.from_pretrained(name)
    print("{}", flush=True)
    for line in sys.stdin:
        [(kind, given)] = json.loads(line).items()
        with torch.inference_mode():
            outputs = [embed(**{kind: given[start : start + BATCH]}) for start in range(0, len(given), BATCH)]
        vectors = torch.nn.functional.normalize(torch.cat([output.pooler_output for output in outputs]).float())
        print(json.dumps(vectors.tolist()), flush=True)
