"""What vLLM serves, read from its configuration and put in the pool's terms."""

import contextlib
from pathlib import Path
from typing import Any, Literal

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 in which most checkpoints are stored)
from huggingface_hub import snapshot_download
from pydantic import BaseModel, SecretStr
from safetensors import safe_open

from .schema.description import ENCODER_TENSORS, Traits, encoder_traits
from .schema.keys import weights_digest
from .schema.model_folder import ALL_FILES, ModelFolder

Precision = Literal["f32", "bf16", "f16", "int16", "int8-int16", "int8-bf16", "int8-f32"]

_MODEL_TYPES = ("idefics3", "smolvlm")
_PRECISIONS: dict[str, Precision] = {"torch.float32": "f32", "torch.bfloat16": "bf16", "torch.float16": "f16"}
_EXACT: tuple[Precision, ...] = ("f32", "int16")  # These are close enough for a vLLM of any dtype.


class Options(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True, title="ec_connector_extra_config"):
    """The connector's settings. Errors leave their values out, since the URL may hold a password."""

    redis: SecretStr
    precisions: tuple[Precision, ...] = ()  # by preference; if empty, f32, int16 and then vLLM's own
    weights: Literal["stored", "int8"] = "stored"


class Served:
    """Raises a `ValueError` for a vLLM whose embeddings its checkpoint alone does not decide."""

    def __init__(self, vllm_config: Any) -> None:
        model, transfer = vllm_config.model_config, vllm_config.ec_transfer_config
        if transfer is None or transfer.ec_role != "ec_consumer":
            raise ValueError('prefill-pool needs an --ec-transfer-config with "ec_role": "ec_consumer"')
        self.options = Options.model_validate(transfer.ec_connector_extra_config)
        if (model_type := model.hf_config.model_type) not in _MODEL_TYPES:
            raise ValueError(f"prefill-pool's connector serves the types {', '.join(_MODEL_TYPES)}, not {model_type}")
        if flags := [flag for flag, is_given in _changes(vllm_config).items() if is_given]:
            raise ValueError(f"the pool's embeddings may not be those of a vLLM with {', '.join(flags)}: leave it out")

        # vLLM draws this at random as it starts, hands it to all its processes, and shows it to no client.
        self.secret: str = transfer.engine_id
        self.precisions = self.options.precisions or tuple(dict.fromkeys((*_EXACT, _PRECISIONS[str(model.dtype)])))
        if not (folder := Path(model.model).expanduser()).is_dir():
            folder = Path(snapshot_download(model.model, revision=model.revision, allow_patterns=ALL_FILES))
        self._model = ModelFolder(folder)
        image = self._model.preprocessing("image")
        self.tiling = {"split": image.get("do_image_splitting", True), "longest_edge": image["size"]["longest_edge"]}

    def acceptable_traits(self) -> list[Traits]:
        """The traits of vLLM's encoder at each acceptable precision, by preference. This reads its weights."""
        with contextlib.ExitStack() as stack:
            shards = [stack.enter_context(safe_open(path, "numpy")) for path in self._model.weight_files()]
            shard_of = {name: shard for shard in shards for name in shard.offset_keys()}
            names = sorted(name for name in shard_of if name.startswith(ENCODER_TENSORS))
            tensors = ((name, shard_of[name].get_tensor(name)) for name in names if _is_float(shard_of[name], name))
            digest = weights_digest(None, self.options.weights, tensors)
        return [
            encoder_traits(self._model, self.options.weights, digest, self.tiling, each) for each in self.precisions
        ]


def _is_float(shard: Any, name: str) -> bool:
    """Some checkpoints hold integers too, such as position ids, which neither engine loads."""
    return shard.get_slice(name).get_dtype() in ("F32", "F16", "BF16")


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
