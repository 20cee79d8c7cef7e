"""How long embeddings stay in the shared store. Kvrocks evicts nothing, so there they must expire."""

from collections.abc import Iterable

from cachetools import TTLCache

from .redis_tier import RedisTier
from .schema.keys import NAMESPACE, Key

KVROCKS_LIFETIME_S = 30 * 24 * 3600

_RENEWALS_A_LIFETIME = 10  # at most, since Kvrocks writes a whole value again to change its lifetime
_CHECK_INTERVAL_S = 600.0
_MAX_CHECKED_KEYS = 20_000


class Lifetimes:
    """Chooses and renews entries' lifetimes. `setting_s` is `redis_lifetime_s`. For one thread."""

    def __init__(self, redis: RedisTier, setting_s: int | None) -> None:
        self._redis, self._setting_s = redis, setting_s
        interval_s = min(_CHECK_INTERVAL_S, (setting_s or KVROCKS_LIFETIME_S) / _RENEWALS_A_LIFETIME)
        self._checked: TTLCache[Key, bool] = TTLCache(_MAX_CHECKED_KEYS, interval_s)

    @property
    def lifetime_s(self) -> int:
        """0 is for ever. The default is only known once the store has been reached."""
        if self._setting_s is not None:
            return self._setting_s
        return KVROCKS_LIFETIME_S if self._redis.is_kvrocks else 0

    def renew(self, used: Iterable[Key]) -> None:
        """Never shortens a life: an entry that another pool stored for longer, or for ever, keeps that."""
        if not (lifetime_ms := self.lifetime_s * 1000):
            return
        keys = [key for key in used if key not in self._checked]
        commands = []
        for key, left_ms in zip(keys, self._redis.send([("PTTL", NAMESPACE + key) for key in keys]), strict=True):
            if isinstance(left_ms, int):
                self._checked[key] = True
                if 0 <= left_ms < lifetime_ms - lifetime_ms // _RENEWALS_A_LIFETIME:
                    commands.append(("PEXPIRE", NAMESPACE + key, lifetime_ms))
        self._redis.send(commands)
