"""`cache export`: writes each item's tensors as they come."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import ByteSize, TypeAdapter, ValidationError

from ..asking.encodings import EncodingRun
from ..asking.export_names import ExportNames
from ..asking.shards import Shards, check_folder
from ..asking.sources import Sources
from ..asking.tensor_file import TensorFile, Tensors
from ..configs.errors import SetupError
from ..models.registry import load_same_model
from ..pipeline.encodings import Encoding
from ..pipeline.runner import OnProgress, Result
from .encoders import PoolEncoder

_DEFAULT_SHARD_SIZE = "1GB"


@dataclass(frozen=True)
class Target:
    path: Path
    shard_bytes: int | None  # None for one file

    @classmethod
    def checked(cls, output: Path, shard_size: str | None) -> Self:
        """A new name without an ending is a folder."""
        is_folder = output.is_dir() or not (output.suffix or os.path.lexists(output))
        if not (is_folder or output.suffix == ".safetensors") or not output.parent.is_dir():
            raise SetupError(f"the output {output} must end in .safetensors or be a folder, in a folder that exists")
        if not is_folder:
            if shard_size is not None:
                raise SetupError(f"--shard-size needs a folder as the output, and {output} is one file")
            return cls(output, None)
        check_folder(output)
        with contextlib.suppress(ValidationError):
            if shard_bytes := TypeAdapter(ByteSize).validate_python(shard_size or _DEFAULT_SHARD_SIZE):
                return cls(output, shard_bytes)
        raise SetupError(f"--shard-size is {shard_size!r}, but must be a size such as 500MB")

    def open(self, metadata: dict[str, str]) -> TensorFile | Shards:
        if self.shard_bytes:
            return Shards(self.path, metadata, self.shard_bytes)
        return TensorFile(self.path.resolve(), metadata)  # A link stays a link.


def export(sources: Sources, encoder: PoolEncoder, target: Target, show: OnProgress) -> Result:
    model, precision = encoder.config.model, encoder.config.precisions.encoder
    metadata = {"model": model.name, "precision": precision, "detail": encoder.detail, "format": "pt"}
    deep_features = load_same_model(model).family.decoder.deep_features
    with (
        contextlib.closing(target.open(metadata)) as writer,
        contextlib.closing(ExportNames(sources.for_model(encoder.kinds))) as items,
    ):
        if isinstance(writer, TensorFile):
            writer.expect(items.name_bytes, items.names)
        run = EncodingRun(encoder, encoder.encode, len(items), show)
        for item, encoding in run.over(items):
            writer.add(_tensors(item.name, encoding, deep_features))
        if not run.progress.answered:
            raise SetupError(f"nothing was written to {target.path}: every item failed")
        writer.finish()
    return Result(run.progress, encoder.run_stats(run.progress.seconds))


def _tensors(name: str, encoding: Encoding, deep_features: int) -> Tensors:
    """[tokens, hidden] in the prompt's order, and Qwen3-VL's [layers, tokens, hidden] for its first layers."""
    assert encoding.embedding is not None
    inputs, *deep = np.split(encoding.embedding, 1 + deep_features, axis=1)
    others = ({"deepstack": deep} if deep else {}) | encoding.decoder_inputs
    return {name: inputs} | {f"{name}:{key}": np.asarray(value) for key, value in others.items()}
