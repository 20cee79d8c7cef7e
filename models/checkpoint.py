"""A model's files, from a folder or the hub."""

import time
from pathlib import Path
from typing import Any

from huggingface_hub import constants as hub_settings

from ..cache.schema.keys import digest
from ..cache.schema.model_folder import ALL_FILES, ModelFolder
from ..configs.errors import SetupError
from .memo import recall, remember

CONFIG_FILES = ["config.json"]
SMALL_FILES = ["*config.json"]  # All that a family reads before its weights.

_NEWEST_FOR_S = 3600  # how long the hub is believed about which commit is the newest


class Checkpoint(ModelFolder):
    def __init__(self, folder: Path, commit: str | None = None) -> None:
        super().__init__(folder)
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

    def json(self, file_name: str) -> Any:
        try:
            return super().json(file_name)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read the model's {file_name} in {self.folder}: {error}") from None

    def chat_template(self) -> str:
        """The template from the first file that has one, in transformers' order."""
        if self.has("chat_template.jinja"):
            return (self.folder / "chat_template.jinja").read_text(encoding="utf-8")
        for file_name in filter(self.has, ["chat_template.json", "tokenizer_config.json"]):
            if isinstance(template := self.json(file_name).get("chat_template"), str):
                return template
        raise SetupError(f"{self.folder} has no chat template: name a file in the setting chat_template")

    def settings_digest(self) -> str:
        """The digest of every JSON file: the configs, the preprocessing and the tokenizer."""
        return digest(*(part for path in sorted(self.folder.glob("*.json")) for part in (path.name, path.read_bytes())))


def _memo_key(name: str) -> list[str]:
    return ["download", hub_settings.ENDPOINT, str(Path(hub_settings.HF_HUB_CACHE).absolute()), name]
