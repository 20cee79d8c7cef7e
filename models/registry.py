"""Finds the family that a checkpoint belongs to."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from ..cache.schema.model_folder import ALL_FILES
from ..configs.errors import SetupError, describe
from ..configs.settings import WeightFormat
from .checkpoint import CONFIG_FILES, SMALL_FILES, Checkpoint
from .family import Family
from .footprint import check_fits, memory_here
from .qwen2_5_vl import Qwen25VL
from .qwen3_5 import Qwen35
from .qwen3_vl import Qwen3VL
from .siglip import Siglip
from .smolvlm import SmolVLM
from .tokenizer import Tokenizer
from .weights import Weights

_FAMILIES: dict[str, Callable[[Checkpoint, Weights], Family]] = {  # by the config's model_type
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_5": Qwen35,
}
_SUPPORTED = (
    "HuggingFaceTB/SmolVLM-256M-Instruct, HuggingFaceTB/SmolVLM-500M-Instruct, "
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct, ibm-granite/granite-docling-258M, "
    "and other unquantised checkpoints of the types " + ", ".join(_FAMILIES)
)
_ORIGINAL = (
    "Only safetensors in floats are read, and not GGUF, ONNX, MLX, GPTQ or AWQ: name the original model, "
    "with --weights int4 or int8 to save memory."
)
_EMBEDDING_FAMILIES = {"siglip": Siglip}  # SigLIP 2 has this type too, unless it is NaFlex.
_SUPPORTED_FOR_EMBEDDING = "google/siglip2-base-patch16-224, and any other SigLIP or SigLIP 2 of a fixed resolution"

AnyFamily = TypeVar("AnyFamily")


@dataclass(frozen=True)
class ModelId:
    """Enough for another node to load the very same model, and to know that it did."""

    source: str  # an absolute folder, or a hub id
    commit: str | None
    weight_format: WeightFormat
    weight_bytes: int
    vision_digest: str
    language_digest: str  # of the decoder, or of an embedding model's text tower
    has_decoder: bool = True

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


@dataclass(frozen=True)
class EmbeddingModel:
    """It has no decoder, and gives a picture or a text one vector."""

    id: ModelId
    checkpoint: Checkpoint
    weights: Weights
    family: Siglip

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint)


def load_same_model(wanted: ModelId, must_fit: bool = False) -> Model:
    model = load_model(wanted.source, wanted.weight_format, wanted.commit, must_fit)
    _check_same(model.id, wanted)
    return model


def load_same_embedding_model(wanted: ModelId) -> EmbeddingModel:
    model = load_embedding_model(wanted.source, wanted.commit)
    _check_same(model.id, wanted)
    return model


def load_model(
    name: str, weight_format: WeightFormat = "stored", revision: str | None = None, must_fit: bool = False
) -> Model:
    """With `must_fit`, it is to run in this machine's memory."""
    checkpoint, weights, family, is_news = _open(name, weight_format, revision, _FAMILIES, _SUPPORTED, must_fit)
    model_id = _identify(name, checkpoint, weights, family.vision_digest(), family.decoder.digest())
    tokenizer = _start_reading_tokenizer(checkpoint)
    generation = _end_tokens(checkpoint, tokenizer), _sampling_defaults(checkpoint)
    model = Model(model_id, checkpoint, weights, family, *generation, tokenizer)
    if is_news:
        _ = model.tokenizer  # offline, the hub's client may hand over half a download, which must not be remembered
        checkpoint.remember_as_newest(name)
    return model


def load_embedding_model(name: str, revision: str | None = None) -> EmbeddingModel:
    checkpoint, weights, family, is_news = _open(
        name, "stored", revision, _EMBEDDING_FAMILIES, _SUPPORTED_FOR_EMBEDDING
    )
    if is_news and checkpoint.has("tokenizer.json"):
        checkpoint.remember_as_newest(name)
    model_id = _identify(name, checkpoint, weights, family.vision_digest(), family.text.digest(), has_decoder=False)
    return EmbeddingModel(model_id, checkpoint, weights, family)


def _open(
    name: str,
    weight_format: WeightFormat,
    revision: str | None,
    families: Mapping[str, Callable[[Checkpoint, Weights], AnyFamily]],
    supported: str,
    must_fit: bool = False,
) -> tuple[Checkpoint, Weights, AnyFamily, bool]:
    """Reads the config first, so that an unsupported model is refused before its weights are downloaded.

    The last value says whether the hub has just named this commit as its newest.
    """
    recent, hint = Checkpoint.recent(name, revision), f"Supported: {supported}"
    try:
        preview = recent or Checkpoint.fetch(name, CONFIG_FILES, revision)
    except SetupError as error:
        raise SetupError(f"{error}\n{hint}") from None
    if revision and not preview.commit:
        raise SetupError(f"model {name!r} is a folder, which has no revision {revision!r}: leave revision out")
    if not preview.has("config.json"):
        raise SetupError(f"model {name!r} has no config.json. {_ORIGINAL} {hint}")
    config = preview.json("config.json")
    if (model_type := config.get("model_type")) not in families:
        raise SetupError(f"model {name!r} has the unsupported type {model_type!r}. {hint}")
    if config.get("quantization_config") or config.get("quantization"):  # The second is MLX's.
        raise SetupError(f"model {name!r} is quantised. {_ORIGINAL} {hint}")
    try:
        families[model_type](recent or Checkpoint.fetch(name, SMALL_FILES, preview.commit), Weights([], weight_format))
    except ValidationError as error:
        raise SetupError(f"model {name!r} has an unsupported config ({describe(error)}). {hint}") from None
    if must_fit:
        check_fits(name, config, weight_format, memory_here())
    checkpoint = recent or Checkpoint.fetch(name, ALL_FILES, preview.commit)
    if not any(checkpoint.folder.glob("model*.safetensors")):
        raise SetupError(f"model {name!r} has no model.safetensors, nor shards of one. {_ORIGINAL} {hint}")
    weights = Weights(checkpoint.weight_files(), weight_format)
    family = families[model_type](checkpoint, weights)
    return checkpoint, weights, family, bool(checkpoint.commit and not (recent or revision))


def _identify(
    name: str, files: Checkpoint, weights: Weights, vision: str, text: str, has_decoder: bool = True
) -> ModelId:
    source = name if files.commit else str(files.folder)
    return ModelId(source, files.commit, weights.asked_format, weights.loaded_bytes, vision, text, has_decoder)


def _check_same(found: ModelId, wanted: ModelId) -> None:
    if found != wanted:
        raise SetupError(f"the copy of {wanted.source} on this node has other weights than the pool's")


def _start_reading_tokenizer(checkpoint: Checkpoint) -> Future[Tokenizer]:
    thread = ThreadPoolExecutor(1, "tokenizer")
    tokenizer = thread.submit(Tokenizer, checkpoint)
    thread.shutdown(wait=False)
    return tokenizer


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    config = checkpoint.json("generation_config.json") if checkpoint.has("generation_config.json") else {}
    neutral = {"repetition_penalty": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    return {name: type(value)(config[name]) for name, value in neutral.items() if config.get(name) not in (None, value)}


def _end_tokens(checkpoint: Checkpoint, tokenizer: Future[Tokenizer]) -> frozenset[int]:
    """Without a generation config, the model's own names the end of a document, and the tokenizer's that of a turn."""
    if checkpoint.has("generation_config.json"):
        ends = [checkpoint.json("generation_config.json").get("eos_token_id")]
    else:
        config, named = checkpoint.json("config.json"), tokenizer.result().named_tokens.get("eos_token", "")
        ends = [config.get("text_config", config).get("eos_token_id"), tokenizer.result().special_ids.get(named)]
    found = frozenset(token for end in ends if end is not None for token in (end if isinstance(end, list) else [end]))
    if not found:
        raise SetupError(f"generation_config.json in {checkpoint.folder} lacks eos_token_id")
    return found
