"""Finds the family that a checkpoint belongs to."""

from dataclasses import dataclass

from pydantic import ValidationError

from ..configs.errors import SetupError, describe
from .checkpoint import ALL_FILES, CONFIG_FILES, Checkpoint
from .smolvlm import SmolVLM
from .tokenizer import Tokenizer

Family = SmolVLM

_FAMILIES: dict[str, type[Family]] = {"idefics3": SmolVLM, "smolvlm": SmolVLM}  # by the config's model_type
_SUPPORTED = (
    "HuggingFaceTB/SmolVLM-256M-Instruct, HuggingFaceTB/SmolVLM-500M-Instruct, "
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct, and other checkpoints of the types " + " and ".join(_FAMILIES)
)


@dataclass(frozen=True)
class ModelId:
    """Enough for another node to load the very same model, and to know that it did."""

    source: str  # an absolute folder, or a hub id
    commit: str | None
    vision_digest: str
    language_digest: str


@dataclass(frozen=True)
class Model:
    id: ModelId
    family: Family
    tokenizer: Tokenizer
    end_tokens: frozenset[int]


def load_model(name: str, commit: str | None = None) -> Model:
    """Reads the config first, so that an unsupported model is refused before its weights are downloaded."""
    try:
        preview = Checkpoint.fetch(name, CONFIG_FILES, commit)
    except SetupError as error:
        raise SetupError(f"{error}\nSupported: {_SUPPORTED}") from None
    model_type = preview.json("config.json").get("model_type")
    if model_type not in _FAMILIES:
        raise SetupError(f"model {name!r} has the unsupported type {model_type!r}. Supported: {_SUPPORTED}")
    checkpoint = Checkpoint.fetch(name, ALL_FILES, preview.commit)
    try:
        family = _FAMILIES[model_type](checkpoint)
    except ValidationError as error:
        raise SetupError(
            f"model {name!r} has an unsupported config ({describe(error)}). Supported: {_SUPPORTED}"
        ) from None
    source = name if checkpoint.commit else str(checkpoint.folder)
    tokenizer = Tokenizer(checkpoint)
    return Model(ModelId(source, checkpoint.commit, *family.digests()), family, tokenizer, _end_tokens(checkpoint))


def _end_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    end = checkpoint.json("generation_config.json").get("eos_token_id")
    if end is None:
        raise SetupError(f"generation_config.json in {checkpoint.folder} lacks eos_token_id")
    return frozenset(end if isinstance(end, list) else [end])
