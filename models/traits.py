"""All that decides a picture's embedding, in a form that an engine without our graphs can work out too."""

from collections.abc import Mapping

from ..cache.description import Traits
from ..cache.keys import FORMAT_VERSION, PREPROCESSING_VERSION
from .checkpoint import Checkpoint
from .layout import Tiling
from .weights import Weights

_ENCODER_TENSORS = ("model.vision_model.", "model.connector.", "model.visual.", "visual.")  # in any family
_BOOKKEEPING = {"_name_or_path", "transformers_version", "processor_class", "image_processor_type"}


def encoder_traits(checkpoint: Checkpoint, weights: Weights, tiling: Tiling, precision: str) -> Traits:
    config = checkpoint.json("config.json")
    return {
        "precision": precision,
        "weight format": weights.format,
        "the digest of the encoder's weights": weights.digest(_ENCODER_TENSORS, None),
        "the version of entries": f"{FORMAT_VERSION}.{PREPROCESSING_VERSION}",
        "model_type": config["model_type"],
        "scale_factor": config.get("scale_factor"),
        **_under("vision_config", config.get("vision_config", {})),
        **_under("preprocessing", checkpoint.preprocessing("image")),
        **_under("tiling", tiling.options),
    }


def _under(heading: str, fields: Mapping[str, object]) -> Traits:
    return {f"{heading}.{name}": value for name, value in fields.items() if name not in _BOOKKEEPING}
