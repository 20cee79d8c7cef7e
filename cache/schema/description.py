"""What made a producer's embeddings, published so that another engine can tell whether they are its model's too."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from .entry import Entry
from .keys import FORMAT_VERSION, LATEST_DESCRIPTION, PREPROCESSING_VERSION, Key, canonical, description_key
from .model_folder import ModelFolder

Traits = Mapping[str, object]  # all that decides a picture's embedding, as JSON values under names that people read

ENCODER_TENSORS = ("model.vision_model.", "model.connector.", "model.visual.", "visual.")  # in any family
_BOOKKEEPING = {"_name_or_path", "transformers_version", "processor_class", "image_processor_type"}


@dataclass(frozen=True)
class Description:
    model: str  # its name, which only people read
    producer: str  # the encoder's
    traits: Traits

    @classmethod
    def read(cls, entry: Entry) -> Self | None:
        try:
            fields = json.loads(entry.text)
            return cls(fields["model"], fields["producer"], dict(fields["traits"]))
        except (ValueError, LookupError, TypeError):
            return None

    def entries(self) -> dict[Key, Entry]:
        """An engine with the same traits finds the first. Any other finds the second, and can say what differs."""
        entry = Entry.of_text(json.dumps(asdict(self)))
        return {description_key(self.traits): entry, LATEST_DESCRIPTION: entry}

    def differences(self, traits: Traits) -> list[str]:
        pairs = {name: (self.traits.get(name), traits.get(name)) for name in {**traits, **self.traits}}
        return [
            f"{name} is {canonical(published)} in the pool and {canonical(own)} here"
            for name, (published, own) in pairs.items()
            if canonical(published) != canonical(own)
        ]


def encoder_traits(
    model: ModelFolder, weight_format: str, encoder_digest: str, tiling: Mapping[str, object], precision: str
) -> Traits:
    """`encoder_digest` is the `weights_digest` of the `ENCODER_TENSORS`, with None for a config."""
    config = model.json("config.json")
    return {
        "precision": precision,
        "weight format": weight_format,
        "the digest of the encoder's weights": encoder_digest,
        "the version of entries": f"{FORMAT_VERSION}.{PREPROCESSING_VERSION}",
        "model_type": config["model_type"],
        "scale_factor": config.get("scale_factor"),
        **_under("vision_config", config.get("vision_config", {})),
        **_under("preprocessing", model.preprocessing("image")),
        **_under("tiling", tiling),
    }


def _under(heading: str, fields: Mapping[str, object]) -> Traits:
    return {f"{heading}.{name}": value for name, value in fields.items() if name not in _BOOKKEEPING}
