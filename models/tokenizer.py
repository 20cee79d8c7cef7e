"""Text to tokens and back."""

import re
from collections.abc import Sequence

import tokenizers

from ..configs.errors import SetupError
from .checkpoint import Checkpoint

# Byte-level BPE spells each byte as a printable character: itself if it is one, else the next unused past U+00FF.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizers.set_max_threads(1)  # the cores belong to inference
        path = checkpoint.folder / "tokenizer.json"
        try:
            self._compiled = tokenizers.Tokenizer.from_file(str(path)).compile()
        except Exception as error:  # the library raises plain exceptions
            raise SetupError(f"cannot read the tokenizer {path}: {error}") from None
        self._added = self._compiled.added_tokens
        self.special_ids = {token.content: token_id for token_id, token in self._added.items() if token.special}
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        config = checkpoint.json("tokenizer_config.json") if checkpoint.has("tokenizer_config.json") else {}
        self.named_tokens = {  # bos_token and the like, for chat templates
            name: value for name, value in config.items() if name.endswith("_token") and isinstance(value, str)
        }

    def added_id(self, text: str) -> int | None:
        """Of a token that was added to the vocabulary, as special or not."""
        return next((token_id for token_id, token in self._added.items() if token.content == text), None)

    def encode_text(self, text: str) -> list[int]:
        """Text that spells a special token stays text. The padding and truncation in its file do not apply."""
        plain = {"add_special_tokens": False, "encode_special_tokens": True}
        return self._compiled.encode(text, **plain, padding=None, truncation=None).ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._compiled.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def continues_word(self, token_id: int) -> bool:
        """Whether it begins with a digit, or a letter of a script that puts spaces between words."""
        first = self.token_bytes(token_id)[:1]
        return first.isalnum() or b"\xc3" <= first <= b"\xda"  # UTF-8 begins so from Latin's accents to Arabic.

    def token_bytes(self, token_id: int) -> bytes:
        """The token's text in UTF-8, which may be only part of a character."""
        if token_id in self._added:
            return self._added[token_id].content.encode()
        return bytes(_BYTE_OF[character] for character in self._compiled.id_to_token(token_id) or "")
