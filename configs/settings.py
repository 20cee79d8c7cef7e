"""Every setting, with its default."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from .errors import SetupError, describe
from .files import read_toml

Int8Precision = Literal["int8-int16", "int8-bf16", "int8-f32"]  # of an encoder, with the type of all the rest
Precision = Literal["f32", "bf16", "f16", "int16", Int8Precision]
WeightFormat = Literal["stored", "int8", "int4"]
Detail = Literal["low", "medium", "high"]
StageName = Literal["probe", Detail]  # what gave an answer under `agree`
DeviceName = Annotated[str, AfterValidator(str.upper)]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]

MIB = 1 << 20
_WORKER_SETTINGS = {
    *("in_process", "address", "pool", "workers", "min_workers", "max_workers"),
    *("scale_down_after_s", "start_timeout_s", "step_timeout_s", "encoder_device", "private_redis_bytes"),
}


def is_int8(precision: Precision) -> bool:
    return precision.startswith("int8")


def needs_kernels(precision: Precision) -> bool:
    """Whether it runs on our own kernels, and not on OpenVINO's."""
    return precision.endswith("int16")


def _bucket_prefix(url: str) -> str:
    parts = url.removesuffix("/").split("/")[2:]
    if not re.fullmatch(r"(?i:s3|gs|az)://[\w$.-]+(/[^\x00-\x1f]*)?", url) or {"", ".", ".."} & {*parts}:
        raise ValueError("write it as s3://BUCKET/FOLDER, gs://... or az://..., without a doubled slash, . or ..")
    return url


class Precisions(NamedTuple):
    """What `precision` comes to on the devices in use."""

    decoder: Precision
    encoder: Precision


class _Environment(EnvSettingsSource):
    def __call__(self) -> dict[str, Any]:
        values = super().__call__()
        # For a Service named prefill-pool, Kubernetes sets PREFILL_POOL_PORT=tcp://HOST:PORT in every pod.
        if re.match("(tcp|udp|sctp)://", str(values.get("port"))):
            del values["port"]
        return values


class Settings(BaseSettings):
    """docs/settings.md explains each field."""

    model_config = SettingsConfigDict(env_prefix="PREFILL_POOL_", env_ignore_empty=True, extra="forbid", frozen=True)

    model: str = Field("HuggingFaceTB/SmolVLM-500M-Instruct", min_length=1)
    revision: str | None = Field(None, min_length=1)
    served_model_name: str | None = Field(None, min_length=1)
    embedding_model: str = Field("google/siglip2-base-patch16-224", min_length=1)
    chat_template: UserPath | None = None
    detail: Detail = "high"
    weights: WeightFormat = "stored"

    in_process: bool | None = None
    address: str | None = None
    pool: str | None = None
    workers: PositiveInt | None = None
    min_workers: int = Field(1, ge=0)
    max_workers: PositiveInt | None = None
    scale_down_after_s: PositiveFloat = 60
    start_timeout_s: PositiveFloat = 900
    step_timeout_s: PositiveFloat = 300
    device: DeviceName = "CPU"
    encoder_device: DeviceName | None = None
    attention: Literal["auto", "paged", "plain"] = "auto"
    precision: Literal["auto", "f32", "bf16", "f16", "int16", "int8"] = "auto"
    mixed_precision: bool = False
    read_on_nodes: bool | None = None
    verbose: bool = False

    chunk_tokens: PositiveInt = 1024
    max_running: PositiveInt = 64
    kv_cache_bytes: ByteSize | None = None

    memory_cache_bytes: ByteSize = ByteSize(128 * MIB)
    prefix_cache: bool = True
    redis: SecretStr | None = None
    redis_kv_bytes: ByteSize | None = None
    redis_lifetime_s: int | None = Field(None, ge=0, le=100 * 365 * 24 * 3600)
    private_redis_bytes: ByteSize = Field(ByteSize(2048 * MIB), gt=0)
    cache_dir: UserPath | None = None
    disk_cache_bytes: ByteSize = Field(ByteSize(50 * 10**9), gt=0)

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    api_key: SecretStr | None = None
    state_dir: UserPath = Field(Path("~/.local/state/prefill-pool"), validate_default=True)
    media_folders: tuple[UserPath, ...] = ()
    media_hosts: tuple[Annotated[str, AfterValidator(str.lower)], ...] = ()
    media_prefixes: tuple[Annotated[str, AfterValidator(_bucket_prefix)], ...] = ()
    output_prefixes: tuple[Annotated[str, AfterValidator(_bucket_prefix)], ...] = ()
    max_request_bytes: ByteSize = ByteSize(64 * MIB)
    max_upload_bytes: ByteSize = ByteSize(8192 * MIB)
    body_timeout_s: PositiveFloat = 30
    max_queued_requests: PositiveInt = 256
    max_queued_batches: PositiveInt = 1000
    max_jobs: PositiveInt = 4
    file_lifetime_s: PositiveInt = 30 * 24 * 3600

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, _Environment(settings_cls)

    @model_validator(mode="after")
    def _check_worker_range(self) -> Self:
        if self.min_workers > (self.max_workers or 1) or not (self.min_workers or self.max_workers):
            raise ValueError("min_workers needs a max_workers that is no smaller")
        return self

    @model_validator(mode="after")
    def _check_in_process(self) -> Self:
        several = {"workers": (self.workers or 1) > 1, "max_workers": self.max_workers}
        for name, given in (several | {"address": self.address, "pool": self.pool}).items():
            if self.in_process and given:
                raise ValueError(f"in_process is one engine without Ray, so it does not go with {name}")
        return self

    @model_validator(mode="after")
    def _check_int16(self) -> Self:
        if self.precision == "int16" and (self.weights == "int8" or self.attention == "plain"):
            raise ValueError(
                "precision int16 has weights of 16 bits and paged attention: leave weights and attention out"
            )
        return self

    @property
    def is_on_this_machine(self) -> bool:
        """Whether a pool that starts with them has no cluster."""
        return bool(self.in_process) or not (self.address or os.environ.get("RAY_ADDRESS"))

    @property
    def leaves_workers_open(self) -> bool:
        """Whether nothing was said about workers, devices or a cluster, here or through Ray's own variable."""
        return not (self.model_fields_set & _WORKER_SETTINGS or os.environ.get("RAY_ADDRESS")) and self.device == "CPU"


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """A flag beats the environment, which beats the config file. A flag that is None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**(_read_config(config) if config else {}) | _Environment(Settings)() | given)
    except ValidationError as error:
        place = f"{config}, the environment or a flag" if config else "the environment or a flag"
        raise SetupError(f"bad setting in {place}: {describe(error)}") from None
    except SettingsError as error:
        raise SetupError(f"{error}: write a list in the environment as JSON") from None


def _read_config(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    for name in ("chat_template", "cache_dir", "state_dir"):  # paths in a file are relative to that file
        if isinstance(values.get(name), str):
            values[name] = path.parent / Path(values[name]).expanduser()
    if isinstance(folders := values.get("media_folders"), list):
        values["media_folders"] = [path.parent / Path(str(folder)).expanduser() for folder in folders]
    return values
