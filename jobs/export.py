"""`cache export`: writes each row's tensors as they come."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import ByteSize, TypeAdapter, ValidationError

from ..configs.errors import SetupError
from ..data.sinks.tensors import ExportNames, Shards, TensorFile, Tensors, check_folder
from ..data.sources.find import SourceOptions, Sources
from ..models.registry import load_same_model
from ..pipeline.progress import Meter, OnProgress, Result
from ..pipeline.responses import Json
from .backends import OpenBackend
from .encode import encode, for_one_pass

_DEFAULT_SHARD_SIZE = "1GB"


@dataclass(frozen=True)
class ExportTarget:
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


def export(
    given: Sequence[str],
    options: SourceOptions,
    target: ExportTarget,
    open_backend: OpenBackend,
    on_progress: OnProgress | None = None,
) -> Result:
    """An earlier export stays as it is if it has the tensors of a row that fails now."""
    sources = Sources(given, options, whole_names=True, is_one_pass=True)
    backend = open_backend(sources.is_small_job, for_one_pass)
    sources.check_taken(backend.model.kinds)
    assert backend.session
    config, failed = backend.session.client.config, set[str]()
    metadata = {"model": config.model.name, "precision": config.precisions.encoder, "detail": backend.detail}
    deep_features = load_same_model(config.model).family.decoder.deep_features
    with (
        contextlib.closing(target.open(metadata | {"format": "pt"})) as writer,
        contextlib.closing(ExportNames(sources)) as rows,
    ):
        if isinstance(writer, TensorFile):
            writer.expect(rows.name_bytes, rows.names)
        meter = Meter(backend, on_progress, len(rows))
        with contextlib.closing(encode(rows, backend, meter, as_arrays=True)) as responses:
            for row, response in responses:
                if response:
                    writer.add(_tensors(row.name, response["data"][0], deep_features))
                    failed.discard(row.name)  # An earlier row of that name has failed.
                else:
                    failed.add(row.name)
        if not meter.progress.answered:
            raise SetupError(f"nothing was written to {target.path}: every item failed")
        if failed and (lost := failed.intersection(writer.earlier_names())):
            raise SetupError(
                f"{target.path} is left as it is, since it has {len(lost)} items that fail now, such as {min(lost)}: "
                "bring them back, take them out of the sources, or name another output"
            )
        writer.finish()
    return meter.result()


def _tensors(name: str, encoding: Json, deep_features: int) -> Tensors:
    """[tokens, hidden] in the prompt's order, and Qwen3-VL's [layers, tokens, hidden] for its first layers."""
    inputs, *deep = np.split(encoding["embedding"], 1 + deep_features, axis=1)
    others = {key: value for key, value in encoding.items() if key not in ("index", "hash", "size", "embedding")}
    others = ({"deepstack": deep} if deep else {}) | others
    return {name: inputs} | {f"{name}:{key}": np.asarray(value) for key, value in others.items()}
