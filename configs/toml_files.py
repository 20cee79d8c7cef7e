"""Reads the TOML files that users write: settings and questions."""

import re
import tomllib
from pathlib import Path
from typing import Any

from .errors import SetupError

MAX_TOML_CHARACTERS = 1_000_000
_MAX_KEY_PARTS = 64  # The parser's time and memory grow with the square of this.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_MAX_KEY_PARTS}}}", re.MULTILINE)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TOML_CHARACTERS + 1)
        if len(text) > MAX_TOML_CHARACTERS:
            raise SetupError(f"{path} is longer than the limit of {MAX_TOML_CHARACTERS:,} characters")
        if key := _LONG_KEY.search(text):
            line = text.count("\n", 0, key.end()) + 1
            raise SetupError(f"{path}, line {line}: a key has more than {_MAX_KEY_PARTS} dotted parts")
        return tomllib.loads(text)
    except RecursionError:
        raise SetupError(f"{path} nests arrays or tables too deeply") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path} as TOML in UTF-8: {error}") from None
