"""A model's files, from a folder or the hub."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, which safetensors then asks it for)
from blake3 import blake3
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..configs.errors import SetupError

CONFIG_FILES = ["config.json"]
ALL_FILES = ["*.json", "*.jinja", "model*.safetensors"]


class _SlowOnlyBar(tqdm):
    """Shows a real download, and stays away when the files are already here."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1.0})  # type: ignore[no-untyped-call]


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
            folder = Path(snapshot_download(name, revision=commit, allow_patterns=files, tqdm_class=_SlowOnlyBar))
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

    def tensor(self, name: str) -> NDArray[Any]:
        """A copy, in its stored type."""
        if name not in self._shard_of:
            raise SetupError(f"the weights in {self.folder} lack {name}")
        tensor: NDArray[Any] = self._shard_of[name].get_tensor(name)
        return tensor

    def digest(self, prefixes: tuple[str, ...], config: object) -> str:
        """Of a config and the tensors under `prefixes`, wherever they lie and however they are sharded."""
        hasher = blake3(json.dumps(config, sort_keys=True).encode())
        for name in sorted(name for name in self._shard_of if name.startswith(prefixes)):
            tensor = self.tensor(name)
            hasher.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
            hasher.update(tensor.reshape(-1).view("u1").data)
        return hasher.hexdigest()

    @cached_property
    def _shard_of(self) -> dict[str, Any]:
        return dict(self._list_tensors())

    def _list_tensors(self) -> Iterator[tuple[str, Any]]:
        index = "model.safetensors.index.json"
        file_names = ["model.safetensors"]
        if self.has(index) and not self.has("model.safetensors"):
            file_names = sorted(set(self.json(index)["weight_map"].values()))
        for path in (self.folder / file_name for file_name in file_names):
            try:
                shard = safe_open(path, "numpy", backend="pread")  # mapped pages would stay beside their copies
                yield from ((name, shard) for name in shard.keys())  # noqa: SIM118  (not a dict)
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read the weights in {path}: {error}") from None
