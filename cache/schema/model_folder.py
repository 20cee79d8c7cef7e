"""Where a folder in transformers' layout keeps a model's settings and weights."""

import json
from pathlib import Path
from typing import Any

ALL_FILES = ["*.json", "*.jinja", "model*.safetensors"]


class ModelFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, file_name: str) -> bool:
        return (self.folder / file_name).exists()

    def json(self, file_name: str) -> Any:
        return json.loads((self.folder / file_name).read_bytes())

    def preprocessing(self, kind: str) -> Any:
        """transformers 5 saves both kinds in one file. Video takes after pictures unless it has settings of its own."""
        joint = self.json("processor_config.json") if self.has("processor_config.json") else {}
        if f"{kind}_processor" in joint:
            return joint[f"{kind}_processor"]
        if kind == "image":
            return self.json("preprocessor_config.json")
        own = "video_preprocessor_config.json"
        return self.json(own) if self.has(own) else self.preprocessing("image")

    def weight_files(self) -> list[Path]:
        index = "model.safetensors.index.json"
        if self.has(index) and not self.has("model.safetensors"):
            return [self.folder / name for name in sorted(set(self.json(index)["weight_map"].values()))]
        return [self.folder / "model.safetensors"]
