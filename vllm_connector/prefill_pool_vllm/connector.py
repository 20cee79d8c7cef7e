"""The class that vLLM loads, once in its scheduler and once in each worker. Only the scheduler's talks to Redis."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorMetadata, ECConnectorRole

from .embeddings import Embedding, Embeddings
from .loads import Loads, Request
from .redis_reader import RedisReader
from .served import Served


@dataclass
class Delivery(ECConnectorMetadata):  # type: ignore[misc]
    embeddings: dict[str, Embedding]  # by vLLM's identifier


class PrefillPoolConnector(ECConnectorBase):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        self._device, self._dtype = vllm_config.device_config.device, vllm_config.model_config.dtype
        if role is ECConnectorRole.SCHEDULER:
            served = Served(vllm_config)
            redis = RedisReader(served.options.redis.get_secret_value())
            redis.check()
            self._loads = Loads(Embeddings(redis, served.acceptable_traits()), served.secret)

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        self._loads.consider(request)
        return True

    def has_cache_item(self, identifier: str) -> bool:
        return self._loads.has(identifier)

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        self._loads.allocate(request.mm_features[index].identifier)

    def build_connector_meta(self, scheduler_output: object) -> Delivery:
        return Delivery(self._loads.end_step())

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **_: object) -> None:
        for identifier, embedding in self._get_connector_metadata().embeddings.items():
            encoder_cache[identifier] = torch.tensor(embedding, dtype=self._dtype, device=self._device)

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **_: object) -> None:
        """Only the pool writes entries, since a key names the code that computed it."""
