"""A model's files, from a folder or the hub."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from ..configs.errors import SetupError
from .layout import Kind

CONFIG_FILES = ["config.json"]
ALL_FILES = ["*.json", "*.jinja", "model*.safetensors"]


log = logging.getLogger(__name__)

_NOTICE_FROM_BYTES = 10**7  # of a download
_NOTICE_INTERVAL_S = 5


class _DownloadNotices(tqdm):
    """In place of the hub's bars, which appear for files that are here already, and hide under a bar of ours."""

    _next_at_s = 0.0  # shared, since the hub counts the same bytes in two bars

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        if self.n > _NOTICE_FROM_BYTES and time.monotonic() > self._next_at_s:
            _DownloadNotices._next_at_s = time.monotonic() + _NOTICE_INTERVAL_S
            log.warning("Downloading the model: %.0f of %.0f MB", self.n / 1e6, (self.total or 0) / 1e6)


class Checkpoint:
    def __init__(self, folder: Path, commit: str | None = None) -> None:
        self.folder = folder
        self.commit = commit  # None unless it came from the hub

    @classmethod
    def fetch(cls, name: str, files: list[str], commit: str | None = None) -> "Checkpoint":
        """`name` is a folder or a hub id. A known commit needs no network once its files are here."""
        if Path(name).expanduser().is_dir():
            return cls(Path(name).expanduser().absolute())
        try:
            folder = Path(snapshot_download(name, revision=commit, allow_patterns=files, tqdm_class=_DownloadNotices))
        except Exception as error:  # the hub's client raises errors of many unrelated kinds
            cause = str(error).strip().partition("\n")[0]
            raise SetupError(f"model {name!r} is not a folder, and the hub did not give it: {cause}") from None
        return cls(folder, commit=folder.name)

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

    def weight_files(self) -> list[Path]:
        index = "model.safetensors.index.json"
        if self.has(index) and not self.has("model.safetensors"):
            return [self.folder / name for name in sorted(set(self.json(index)["weight_map"].values()))]
        return [self.folder / "model.safetensors"]
