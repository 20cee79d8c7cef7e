"""A model's files, from a folder or the hub."""

import json
import time
from pathlib import Path
from typing import Any

from huggingface_hub import constants as hub_settings

from ..cache.keys import digest
from ..configs.errors import SetupError
from .layout import Kind
from .memo import recall, remember

CONFIG_FILES = ["config.json"]
ALL_FILES = ["*.json", "*.jinja", "model*.safetensors"]

_NEWEST_FOR_S = 3600  # how long the hub is believed about which commit is the newest


class Checkpoint:
    def __init__(self, folder: Path, commit: str | None = None) -> None:
        self.folder = folder
        self.commit = commit  # None unless it came from the hub

    @classmethod
    def fetch(cls, name: str, files: list[str], commit: str | None = None) -> "Checkpoint":
        """`name` is a folder or a hub id. A known commit needs no network once its files are here."""
        if Path(name).expanduser().is_dir():
            return cls(Path(name).expanduser().absolute())
        from .hub import download  # the hub's client takes a fifth of a second to import

        folder = download(name, files, commit)
        return cls(folder, commit=folder.name)

    @classmethod
    def recent(cls, name: str, commit: str | None = None) -> "Checkpoint | None":
        """What `remember_as_newest` noted a short while ago, if all its files are still here."""
        if Path(name).expanduser().is_dir() or not (memo := recall(_memo_key(name))):
            return None
        noted = cls(Path(memo["folder"]), memo["commit"])
        is_fresh = 0 <= time.time() - memo["noted_at_s"] < _NEWEST_FOR_S
        return noted if is_fresh and commit in (None, noted.commit) and all(map(noted.has, memo["files"])) else None

    def remember_as_newest(self, name: str) -> None:
        files = [path.name for pattern in ALL_FILES for path in self.folder.glob(pattern)]
        memo = {"folder": str(self.folder), "commit": self.commit, "files": files, "noted_at_s": time.time()}
        remember(_memo_key(name), memo)

    def has(self, file_name: str) -> bool:
        return (self.folder / file_name).exists()

    def json(self, file_name: str) -> Any:
        try:
            return json.loads((self.folder / file_name).read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read the model's {file_name} in {self.folder}: {error}") from None

    def chat_template(self) -> str:
        """From the first place that has one, in transformers' order."""
        if self.has("chat_template.jinja"):
            return (self.folder / "chat_template.jinja").read_text(encoding="utf-8")
        for file_name in filter(self.has, ["chat_template.json", "tokenizer_config.json"]):
            if isinstance(template := self.json(file_name).get("chat_template"), str):
                return template
        raise SetupError(f"{self.folder} has no chat template: name a file in the setting chat_template")

    def preprocessing(self, kind: Kind) -> Any:
        """transformers 5 saves both kinds in one file. Video takes after pictures unless it has settings of its own."""
        joint = self.json("processor_config.json") if self.has("processor_config.json") else {}
        if f"{kind}_processor" in joint:
            return joint[f"{kind}_processor"]
        if kind == "image":
            return self.json("preprocessor_config.json")
        own = "video_preprocessor_config.json"
        return self.json(own) if self.has(own) else self.preprocessing("image")

    def settings_digest(self) -> str:
        """Of every JSON file: the configs, the preprocessing and the tokenizer."""
        return digest(*(part for path in sorted(self.folder.glob("*.json")) for part in (path.name, path.read_bytes())))

    def weight_files(self) -> list[Path]:
        index = "model.safetensors.index.json"
        if self.has(index) and not self.has("model.safetensors"):
            return [self.folder / name for name in sorted(set(self.json(index)["weight_map"].values()))]
        return [self.folder / "model.safetensors"]


def _memo_key(name: str) -> list[str]:
    return ["download", hub_settings.ENDPOINT, str(Path(hub_settings.HF_HUB_CACHE).absolute()), name]
