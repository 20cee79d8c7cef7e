"""What vLLM serves, read from its configuration and put in the pool's terms."""

from typing import Any

from pydantic import BaseModel, SecretStr, ValidationError

from .pool.cache.description import Traits
from .pool.configs.errors import SetupError, describe
from .pool.configs.settings import Precision, WeightFormat
from .pool.models.checkpoint import ALL_FILES, Checkpoint
from .pool.models.layout import Tiling
from .pool.models.traits import encoder_traits
from .pool.models.weights import Weights

_MODEL_TYPES = ("idefics3", "smolvlm")
_PRECISIONS: dict[str, Precision] = {"torch.float32": "f32", "torch.bfloat16": "bf16", "torch.float16": "f16"}
_EXACT: tuple[Precision, ...] = ("f32", "int16")  # These are close enough for a vLLM of any dtype.


class Options(BaseModel, frozen=True, extra="forbid"):
    """vLLM's `ec_connector_extra_config`."""

    redis: SecretStr
    precisions: tuple[Precision, ...] = ()  # by preference; if empty, f32, int16 and then vLLM's own
    weights: WeightFormat = "stored"


class Served:
    """Raises a `SetupError` for a vLLM whose embeddings its checkpoint alone does not decide."""

    def __init__(self, vllm_config: Any) -> None:
        model, transfer = vllm_config.model_config, vllm_config.ec_transfer_config
        if transfer is None or transfer.ec_role != "ec_consumer":
            raise SetupError('prefill-pool needs an --ec-transfer-config with "ec_role": "ec_consumer"')
        try:
            self.options = Options.model_validate(transfer.ec_connector_extra_config)
        except ValidationError as error:
            raise SetupError(f"in ec_connector_extra_config, {describe(error)}") from None
        if (model_type := model.hf_config.model_type) not in _MODEL_TYPES:
            raise SetupError(f"prefill-pool's connector serves the types {', '.join(_MODEL_TYPES)}, not {model_type}")
        if flags := [flag for flag, is_given in _changes(vllm_config).items() if is_given]:
            raise SetupError(f"the pool's embeddings may not be those of a vLLM with {', '.join(flags)}: leave it out")

        # vLLM draws this at random as it starts, hands it to all its processes, and shows it to no client.
        self.secret: str = transfer.engine_id
        self.precisions = self.options.precisions or tuple(dict.fromkeys((*_EXACT, _PRECISIONS[str(model.dtype)])))
        self._checkpoint = Checkpoint.fetch(model.model, ALL_FILES, model.revision)
        preprocessing = self._checkpoint.preprocessing("image")
        self.tiling = Tiling(preprocessing.get("do_image_splitting", True), preprocessing["size"]["longest_edge"])

    def acceptable_traits(self) -> list[Traits]:
        """For each precision, by preference. This reads the encoder's weights."""
        weights = Weights(self._checkpoint.weight_files(), self.options.weights)
        return [encoder_traits(self._checkpoint, weights, self.tiling, precision) for precision in self.precisions]


def _changes(vllm_config: Any) -> dict[str, object]:
    """The flags that change the weights, the pixels or their tiling."""
    model, lora = vllm_config.model_config, vllm_config.lora_config
    return {
        "--mm-processor-kwargs": model.multimodal_config.mm_processor_kwargs,
        "--media-io-kwargs": model.multimodal_config.media_io_kwargs.get("image"),
        "--hf-overrides": model.hf_overrides,
        "--hf-config-path": model.hf_config_path,
        "--quantization": model.quantization,
        "--load-format dummy": vllm_config.load_config.load_format == "dummy",
        "--enable-tower-connector-lora": lora and lora.enable_tower_connector_lora,
    }
