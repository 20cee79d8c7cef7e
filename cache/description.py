"""What made a producer's embeddings, published so that another engine can tell whether they are its model's too."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from .entry import Entry
from .keys import LATEST_DESCRIPTION, Key, canonical, description_key

Traits = Mapping[str, object]  # all that decides a picture's embedding, as JSON values under names that people read


@dataclass(frozen=True)
class Description:
    model: str  # its name, which only people read
    producer: str  # the encoder's
    traits: Traits

    @classmethod
    def read(cls, entry: Entry | None) -> Self | None:
        try:
            fields = json.loads(entry.text) if entry else {}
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
