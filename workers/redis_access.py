"""A Redis as the process that owns a pool sees it: how full it is, and how much of it KV may take."""

from typing import Any

from pydantic import SecretStr

from ..cache.kv_store import DEFAULT_BUDGET_BYTES, KV_TRIALS
from ..cache.redis_tier import RedisTier
from ..configs.settings import Settings


class RedisAccess:
    """Without a URL, its tiers are down for good and count no faults."""

    def __init__(self, url: SecretStr | None) -> None:
        self.is_named, self._url, self._link = url is not None, url, None
        self.tier: RedisTier = _NoRedis()  # for embeddings and claims
        self.kv_tier: RedisTier = _NoRedis()
        if url:
            from ..cache.redis_link import Link  # Redis's client is slow to import, and a small job needs none.

            self._link = Link(url)
            self.tier, self.kv_tier = RedisTier(self._link), RedisTier(Link(url))

    @classmethod
    def checked(cls, url: SecretStr | None) -> "RedisAccess":
        if url:
            from ..cache.redis_link import check_url

            check_url(url)
        return cls(url)

    def memory(self) -> dict[str, Any] | None:
        """Redis's own figures, or None while it is down."""
        if self._link is None:
            return None
        import redis

        try:
            return self._link.memory()
        except redis.ResponseError:  # it is up, but does not let us ask
            return {}
        except redis.RedisError:
            return None

    def kv_budget_bytes(self, settings: Settings) -> int:
        """Refuses a Redis whose user may not store KV, unless the settings keep KV out of it."""
        if self._url is None or self._link is None or settings.redis_kv_bytes == 0:
            return 0
        from ..cache.redis_link import check_url

        memory = self.memory()
        if memory is not None and settings.prefix_cache:
            check_url(self._url, KV_TRIALS, otherwise=", or keep KV out of Redis with redis_kv_bytes = 0")
        # Kvrocks frees a deleted block only when it compacts, so a share of its terabytes would be too much.
        max_bytes = 0 if self._link.is_kvrocks else int((memory or {}).get("maxmemory", 0))
        return settings.redis_kv_bytes or max_bytes // 4 or DEFAULT_BUDGET_BYTES


class _NoRedis(RedisTier):
    exists = False

    def __init__(self) -> None:
        super().__init__(lambda commands: [])
        self.up = False

    def probe_soon(self) -> None:
        """There is nothing to come back."""
