"""Starts a pool, and stops it again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import ray

from ..configs.errors import SetupError
from ..configs.settings import Settings
from ..models.registry import ModelId
from .client import PoolClient, call
from .cluster import ray_connection
from .fleet import on_node
from .pool import PoolActor
from .redis_service import check_url


@contextlib.contextmanager
def launch_pool(settings: Settings, model: ModelId, began_at_s: float) -> Iterator[PoolClient]:
    if settings.redis:
        check_url(settings.redis)
    with ray_connection(settings.address):
        actor: Any = ray.remote(PoolActor).options(**on_node(ray.get_runtime_context().get_node_id())).remote()
        try:
            call(actor.start.remote(settings, model, began_at_s))
            with contextlib.closing(PoolClient(actor)) as client:
                yield client
        finally:
            with contextlib.suppress(SetupError):
                call(actor.close.remote())
            ray.kill(actor)  # and with it the workers that it owns
