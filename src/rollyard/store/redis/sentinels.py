"""Asking Redis's Sentinels which node is the primary, and which replicas could take its place."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import Redis, Sentinel

_REPLY_SECONDS = 1


class Primary(NamedTuple):
    url: str
    successors: int = 0
    """How many replicas are in sync and within a Sentinel's reach. A failover may promote any of them."""


class _View(NamedTuple):
    """What one Sentinel says. The epoch grows with each failover."""

    epoch: int
    address: tuple[str, int]
    is_being_replaced: bool
    known_replicas: int
    successors: int


class Sentinels:
    def __init__(self, url: str, addresses: Sequence[tuple[str, int]], password: str | None, min_replicas: int) -> None:
        """In place of a host, the URL has the name by which the Sentinels know the primary."""
        self._url = urlsplit(url)
        self._name = self._url.netloc.rpartition("@")[2].partition(":")[0]
        self._min_replicas = min_replicas
        options = {"password": password, "protocol": 2, "ssl": self._url.scheme == "rediss"}
        self._sentinel = Sentinel(addresses, sentinel_kwargs=options)

    async def close(self) -> None:
        await self._sentinel.aclose()

    async def primary(self) -> Primary | None:
        """None while no node is fit to be written to. Raises ConnectionError if no Sentinel answers."""
        # Not `discover_master`, which believes the first Sentinel that answers, even one that missed a failover.
        answers = await asyncio.gather(*map(self._ask, self._sentinel.sentinels), return_exceptions=True)
        views = [answer for answer in answers if isinstance(answer, _View)]
        if not views:
            reasons = "; ".join(sorted({str(answer) or "it timed out" for answer in answers}))
            raise exceptions.ConnectionError(f"no Sentinel says where {self._name!r} is: {reasons}")
        newest = max(views, key=lambda view: view.epoch)
        views = [view for view in views if view.epoch == newest.epoch]
        if any(view.is_being_replaced for view in views):
            return None
        # A replica that no Sentinel has found yet would never be promoted, so its copy is of no use.
        if max(view.known_replicas for view in views) < self._min_replicas:
            return None
        return Primary(self._url_of(*newest.address), max(view.successors for view in views))

    async def _ask(self, sentinel: Redis) -> _View:
        async with asyncio.timeout(_REPLY_SECONDS):
            state: Any = await sentinel.sentinel_master(self._name)
            replicas = await sentinel.sentinel_slaves(self._name)
            # Asked last, so that a new primary's replicas are never taken for the old one's.
            address: Any = await sentinel.sentinel_get_master_addr_by_name(self._name, return_responses=True)
        host, port = _text(address[0]), int(address[1])
        is_being_replaced = "failover_in_progress" in state["flags"] and (host, port) == (state["ip"], state["port"])
        # By run id, since one replica can be listed under two addresses. The one just promoted is still listed.
        successors = {each["runid"] for each in replicas if _can_succeed(each) and _address(each) != (host, port)}
        return _View(state["config-epoch"], (host, port), is_being_replaced, len(replicas), len(successors))

    def _url_of(self, host: str, port: int) -> str:
        user, at, _ = self._url.netloc.rpartition("@")
        host = f"[{host}]" if ":" in host else host
        return self._url._replace(netloc=f"{user}{at}{host}:{port}").geturl()


def _can_succeed(replica: dict[str, Any]) -> bool:
    return replica["master-link-status"] == "ok" and not replica["is_sdown"] and not replica["is_disconnected"]


def _address(node: dict[str, Any]) -> tuple[str, int]:
    return node["ip"], node["port"]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
