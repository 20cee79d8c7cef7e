"""Which nodes the cluster has, and what each of them holds. No node, however broken, holds up the others."""

import asyncio
import itertools

from ...configs.errors import SetupError
from .placement import Node
from .runtime import NodeOffer, Runtime, backoff_s, now_s

_LISTING_TIMEOUT_S = 10
_LOOK_TIMEOUT_S = 120
_POLL_S = 0.05


class NodeRegistry:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._known: dict[str, Node] = {}
        self._looking: dict[str, asyncio.Task[None]] = {}
        self.failures: dict[str, str] = {}  # by node id
        self.listing_fault: str | None = None

    @property
    def nodes(self) -> list[Node]:
        """The nodes that are alive and offer cores, the oldest known first."""
        return list(self._known.values())

    @property
    def has_unseen_nodes(self) -> bool:
        """Whether the first look at some node is still under way."""
        return len(self._known) + len(self.failures) < len(self._looking)

    async def refresh(self) -> None:
        """New nodes are looked at in the background. While the cluster does not answer, the old list stands."""
        try:
            async with asyncio.timeout(_LISTING_TIMEOUT_S):
                offers = {offer.id: offer for offer in await self._runtime.node_offers()}
        except Exception as error:
            self.listing_fault = f"Ray does not list its nodes: {last_line(error)}"
            return
        self.listing_fault = None
        for gone in [node_id for node_id in self._looking if node_id not in offers]:
            self._looking.pop(gone).cancel()
            self._known.pop(gone, None)
            self.failures.pop(gone, None)
        for offer in offers.values():
            if offer.id not in self._looking:
                self._looking[offer.id] = asyncio.create_task(self._look_at(offer))

    async def survey(self, patience_s: float = _LOOK_TIMEOUT_S + 1) -> None:
        """Refreshes, and waits for the first look at each node."""
        deadline_s = now_s() + patience_s
        await self.refresh()
        while now_s() < deadline_s and (self.listing_fault or self.has_unseen_nodes):
            await asyncio.sleep(1 if self.listing_fault else _POLL_S)
            if self.listing_fault:
                await self.refresh()
        if not self._known and (faults := [*filter(None, [self.listing_fault]), *self.failures.values()]):
            raise SetupError("; ".join(faults))

    async def _look_at(self, offer: NodeOffer) -> None:
        """Asks a node what it holds, again and again until it answers or goes."""
        for failures in itertools.count(1):
            try:
                async with asyncio.timeout(_LOOK_TIMEOUT_S):
                    self._known[offer.id] = await self._runtime.look_at(offer)
            except Exception as error:
                self.failures[offer.id] = f"node {offer.address} cannot run prefill-pool: {last_line(error)}"
                await asyncio.sleep(backoff_s(failures))
            else:
                self.failures.pop(offer.id, None)
                return


def last_line(error: Exception) -> str:
    """Ray's errors hold a whole traceback, and a timeout holds nothing."""
    return str(error).strip().rpartition("\n")[2] or "it did not answer in time"
