"""Texts and pictures whose vectors must equal transformers'. Run as a program, it writes those vectors."""

import io
import json
import tempfile
from pathlib import Path

from PIL import Image

from tests.parity.cases import shapes
from tests.support.samples import drawing, file_bytes
from tests.support.tiny_siglip import write_tiny_siglip

VECTORS = Path(__file__).with_name("siglip.json")
MODELS = {"tiny": None, "siglip2": "google/siglip2-base-patch16-224", "siglip": "google/siglip-base-patch16-224"}
TEXTS = ["A red square", "ein Bär, der läuft"]


def pictures():
    """The last is a JPEG so large that only a part of it is decoded."""
    return [file_bytes(drawing(0, (50, 311))), file_bytes(shapes().resize((4000, 3000)), "JPEG", quality=90)]


def source(name, folder):
    return MODELS[name] or str(write_tiny_siglip(folder))


def _vectors(source):
    import torch
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(source, dtype=torch.float32), AutoTokenizer.from_pretrained(source)
    padding = dict(padding="max_length", max_length=model.config.text_config.max_position_embeddings)
    token_ids = tokenizer([text.lower() for text in TEXTS], **padding, return_tensors="pt")["input_ids"]
    opened = [Image.open(io.BytesIO(data)) for data in pictures()]
    pixels = AutoImageProcessor.from_pretrained(source, backend="pil")(opened, return_tensors="pt")
    with torch.no_grad():
        output = model(input_ids=token_ids, **pixels)
    return [[round(value, 5) for value in row] for row in torch.cat([output.text_embeds, output.image_embeds]).tolist()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        VECTORS.write_text(json.dumps({name: _vectors(source(name, Path(folder))) for name in MODELS}) + "\n")
