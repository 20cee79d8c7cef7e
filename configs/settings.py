"""Every setting, with its default."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ByteSize, Field, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from .errors import SetupError, describe

Precision = Literal["f32", "bf16", "f16"]
Detail = Literal["low", "high"]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]

MIB = 1 << 20


class Settings(BaseSettings):
    """docs/settings.md explains each field."""

    model_config = SettingsConfigDict(env_prefix="PREFILL_POOL_", env_ignore_empty=True, extra="forbid", frozen=True)

    model: str = Field("HuggingFaceTB/SmolVLM-500M-Instruct", min_length=1)
    chat_template: UserPath | None = None
    detail: Detail = "high"

    address: str | None = None
    workers: PositiveInt | None = None
    device: Annotated[str, AfterValidator(str.upper)] = "CPU"
    precision: Precision | Literal["auto"] = "auto"

    chunk_tokens: PositiveInt = 1024
    max_running: PositiveInt = 64
    kv_cache_bytes: ByteSize = ByteSize(768 * MIB)

    memory_cache_bytes: ByteSize = ByteSize(128 * MIB)
    prefix_cache: bool = True
    redis: SecretStr | None = None
    redis_kv_bytes: ByteSize | None = None
    private_redis_bytes: ByteSize = Field(ByteSize(2048 * MIB), gt=0)
    cache_dir: UserPath | None = None
    disk_cache_bytes: ByteSize = Field(ByteSize(50 * 10**9), gt=0)


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """A flag beats the environment, which beats the config file. A flag that is None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**(_read_config(config) if config else {}) | EnvSettingsSource(Settings)() | given)
    except ValidationError as error:
        place = f"{config}, the environment or a flag" if config else "the environment or a flag"
        raise SetupError(f"bad setting in {place}: {describe(error)}") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path} as TOML in UTF-8: {error}") from None
    for name in ("chat_template", "cache_dir"):  # paths in a file are relative to that file
        if isinstance(values.get(name), str):
            values[name] = path.parent / Path(values[name]).expanduser()
    return values
