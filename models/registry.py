"""Finds the family that a checkpoint belongs to."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from ..cache.schema.model_folder import ALL_FILES
from ..configs.errors import SetupError, describe
from ..configs.settings import WeightFormat
from .checkpoint import CONFIG_FILES, Checkpoint
from .family import Family
from .qwen2_5_vl import Qwen25VL
from .qwen3_vl import Qwen3VL
from .smolvlm import SmolVLM
from .tokenizer import Tokenizer
from .weights import Weights

_FAMILIES: dict[str, Callable[[Checkpoint, Weights], Family]] = {  # by the config's model_type
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
}
_SUPPORTED = (
    "HuggingFaceTB/SmolVLM-256M-Instruct, HuggingFaceTB/SmolVLM-500M-Instruct, "
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct, ibm-granite/granite-docling-258M, "
    "and other unquantised checkpoints of the types " + ", ".join(_FAMILIES)
)


@dataclass(frozen=True)
class ModelId:
    """Enough for another node to load the very same model, and to know that it did."""

    source: str  # an absolute folder, or a hub id
    commit: str | None
    weight_format: WeightFormat
    weight_bytes: int
    vision_digest: str
    language_digest: str

    @property
    def name(self) -> str:
        return self.source if self.weight_format == "stored" else f"{self.source}, {self.weight_format}"


@dataclass(frozen=True)
class Model:
    id: ModelId
    checkpoint: Checkpoint
    weights: Weights
    family: Family
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, float]  # those that its publisher chose, by the names of a request's fields
    _tokenizer: Future[Tokenizer]

    @property
    def tokenizer(self) -> Tokenizer:
        """It is read on a thread of its own, while the caller compiles graphs or starts workers."""
        return self._tokenizer.result()

    @property
    def context_tokens(self) -> int:
        return self.family.decoder.config.max_position_embeddings

    @property
    def writes_doctags(self) -> bool:
        return "<doctag>" in self.tokenizer.special_ids

    @cached_property
    def word_ends(self) -> NDArray[np.float32]:
        """[vocabulary]: 1 for a token that ends the word before it, and 0 for one that makes it longer."""
        tokens = range(self.family.decoder.config.vocab_size)
        return np.array([not self.tokenizer.continues_word(token) for token in tokens], np.float32)


def load_same_model(wanted: ModelId) -> Model:
    model = load_model(wanted.source, wanted.weight_format, wanted.commit)
    if model.id != wanted:
        raise SetupError(f"the copy of {wanted.source} on this node has other weights than the pool's")
    return model


def load_model(name: str, weight_format: WeightFormat = "stored", revision: str | None = None) -> Model:
    """Reads the config first, so that an unsupported model is refused before its weights are downloaded."""
    recent = Checkpoint.recent(name, revision)
    try:
        preview = recent or Checkpoint.fetch(name, CONFIG_FILES, revision)
    except SetupError as error:
        raise SetupError(f"{error}\nSupported: {_SUPPORTED}") from None
    if revision and not preview.commit:
        raise SetupError(f"model {name!r} is a folder, which has no revision {revision!r}: leave revision out")
    config = preview.json("config.json")
    if (model_type := config.get("model_type")) not in _FAMILIES:
        raise SetupError(f"model {name!r} has the unsupported type {model_type!r}. Supported: {_SUPPORTED}")
    if config.get("quantization_config"):
        raise SetupError(f"model {name!r} is quantised: use its original with --weights int8. Supported: {_SUPPORTED}")
    checkpoint = recent or Checkpoint.fetch(name, ALL_FILES, preview.commit)
    weights = Weights(checkpoint.weight_files(), weight_format)
    try:
        family = _FAMILIES[model_type](checkpoint, weights)
    except ValidationError as error:
        raise SetupError(
            f"model {name!r} has an unsupported config ({describe(error)}). Supported: {_SUPPORTED}"
        ) from None
    source = name if checkpoint.commit else str(checkpoint.folder)
    digests = family.vision_digest(), family.decoder.digest()
    model_id = ModelId(source, checkpoint.commit, weight_format, weights.loaded_bytes, *digests)
    generation = _end_tokens(checkpoint), _sampling_defaults(checkpoint)
    model = Model(model_id, checkpoint, weights, family, *generation, _start_reading_tokenizer(checkpoint))
    if checkpoint.commit and not (recent or revision):
        _ = model.tokenizer  # offline, the hub's client may hand over half a download, which must not be remembered
        checkpoint.remember_as_newest(name)
    return model


def _start_reading_tokenizer(checkpoint: Checkpoint) -> Future[Tokenizer]:
    thread = ThreadPoolExecutor(1, "tokenizer")
    tokenizer = thread.submit(Tokenizer, checkpoint)
    thread.shutdown(wait=False)
    return tokenizer


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    config = checkpoint.json("generation_config.json")
    neutral = {"repetition_penalty": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    return {name: type(value)(config[name]) for name, value in neutral.items() if config.get(name) not in (None, value)}


def _end_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    end = checkpoint.json("generation_config.json").get("eos_token_id")
    if end is None:
        raise SetupError(f"generation_config.json in {checkpoint.folder} lacks eos_token_id")
    return frozenset(end if isinstance(end, list) else [end])
