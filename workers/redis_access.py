"""A Redis as the process that owns a pool sees it: how full it is, and how much of it KV may take."""

from typing import Any

from pydantic import SecretStr

from ..cache.kv_store import DEFAULT_BUDGET_BYTES
from ..cache.redis_tier import RedisTier
from ..configs.settings import Settings


class RedisAccess:
    """Without a URL, its tier is down for good and counts no faults."""

    def __init__(self, url: SecretStr | None) -> None:
        self.is_named, self._link = url is not None, None
        if url:
            from ..cache.redis_link import Link  # Redis's client is slow to import, and a small job needs none.

            self._link = Link(url)
        self.tier = RedisTier(self._link.send) if self._link else _NoRedis()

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
        if self._link is None:
            return 0
        if settings.redis_kv_bytes is not None:
            return settings.redis_kv_bytes
        return int((self.memory() or {}).get("maxmemory", 0)) // 4 or DEFAULT_BUDGET_BYTES


class _NoRedis(RedisTier):
    def __init__(self) -> None:
        super().__init__(lambda commands: [])
        self.up = False

    def probe_soon(self) -> None:
        """There is nothing to come back."""
