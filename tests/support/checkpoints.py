"""Parts of a checkpoint with seeded random weights."""

import json

import numpy as np


class RandomTensors(dict):
    def __init__(self, seed, dtype=np.float32):
        self._random, self._dtype = np.random.default_rng(seed), dtype

    def add(self, name, *shape, mean=0.0, spread=None):
        spread = spread or np.prod(shape[1:]) ** -0.5
        self[name] = self._random.normal(mean, spread, shape).astype(self._dtype)

    def add_with_bias(self, name, *shape, **options):
        self.add(f"{name}.weight", *shape, **options)
        self.add(f"{name}.bias", shape[0], spread=0.1)


def byte_tokenizer(special_tokens):
    """Each byte of text is a token, and the special ones follow from 256."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(others)): byte for byte in range(256)}
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    byte_level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True)
    return {
        "version": "1.0",
        "added_tokens": [dict(id=256 + i, content=token, **flags) for i, token in enumerate(special_tokens)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def write_json_files(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
