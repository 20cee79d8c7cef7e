"""Starts a pool and stops it again, or joins one that a server keeps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import ray

from ..cache.redis_link import check_url
from ..configs.errors import SetupError
from ..configs.settings import Settings
from ..models.registry import ModelId
from .client import RayPoolClient, call
from .cluster.connection import NAMESPACE, check_ray, inherited_address, ray_connection
from .cluster.ray_runtime import RayRuntime, on_node
from .pool import PoolActor

_CLOSE_PATIENCE_S = 10


@contextlib.contextmanager
def launch_pool(settings: Settings, model: ModelId, template: str, began_at_s: float) -> Iterator[RayPoolClient]:
    """A pool with a name is there for others to join, so a private Ray then gets a job server."""
    if settings.redis:
        check_url(settings.redis)
    with ray_connection(settings.address, job_server=bool(settings.pool), verbose=settings.verbose):
        options = on_node(ray.get_runtime_context().get_node_id()) | _naming(settings.pool) | {"max_restarts": -1}
        try:
            actor: Any = ray.remote(PoolActor).options(**options).remote(settings, RayRuntime())
        except ray.exceptions.ActorAlreadyExistsError:
            raise SetupError(
                f"this cluster already has a pool named {settings.pool!r}: choose another --pool"
            ) from None
        try:
            ledger = call(actor.start, model, template, began_at_s)
            with contextlib.closing(RayPoolClient(actor, ledger)) as client:
                yield client
        finally:
            with contextlib.suppress(SetupError, TimeoutError):
                call(actor.close, patience_s=_CLOSE_PATIENCE_S)
            with contextlib.suppress(SetupError):
                check_ray()
                ray.kill(actor)  # and with it the workers that it owns


@contextlib.contextmanager
def join_pool(settings: Settings) -> Iterator[RayPoolClient]:
    with ray_connection(settings.address or inherited_address() or "auto", verbose=settings.verbose):
        try:
            actor = ray.get_actor(**_naming(settings.pool))
        except ValueError:
            raise SetupError(
                f"this cluster has no pool named {settings.pool!r}: `prefill-pool serve` keeps one"
            ) from None
        with contextlib.closing(RayPoolClient(actor)) as client:
            yield client


def _naming(pool: str | None) -> dict[str, str]:
    return {"name": f"pool:{pool}", "namespace": NAMESPACE} if pool else {}
