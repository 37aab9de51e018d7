"""How we prove who we are to the API server. A kubeconfig's credentials expire, and are then read again.

Kubernetes' library is slow to import, so it is loaded on first use.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from rollyard.schemas.errors import ErrorCode, RollyardError

if TYPE_CHECKING:
    from kubernetes.aio.client import Configuration

# Of a token's life. The rest is for requests on their way, and for clocks that differ.
_USED_SHARE = 0.8
# A plugin that keeps printing an expired token is run no more often than this.
_LEAST_SECONDS = 1
# If a token is refused this soon after it replaced a refused one, yet another would not help.
_HOPELESS_SECONDS = 5


class Credentials:
    """What one reading of a kubeconfig gave. `expiry` is a Unix time."""

    def __init__(self, configuration: "Configuration", expiry: float = math.inf) -> None:
        from kubernetes.aio.client.rest import RESTClientObject

        self.configuration = configuration
        rest = RESTClientObject(configuration)
        self.connection: dict[str, Any] = {
            "ssl": rest.ssl_context,
            "server_hostname": configuration.tls_server_name,
            "proxy": rest.proxy,
        }
        """Arguments for aiohttp."""
        # The wall clock, since the monotonic one stands still while a laptop sleeps.
        now = time.time()
        self.renew_at = now + max(_USED_SHARE * (expiry - now), _LEAST_SECONDS)

    async def headers(self) -> dict[str, str]:
        authorization = await self.configuration.get_api_key_with_prefix("BearerToken")
        return {"Authorization": authorization.strip()} if authorization else {}

    async def token(self) -> str | None:
        """None for a client certificate."""
        scheme, _, token = (await self.headers()).get("Authorization", "").partition(" ")
        return token if scheme.lower() == "bearer" else None

    @property
    def proof(self) -> tuple[str | None, str | None]:
        """Differs between two readings if the token or the certificate does."""
        return self.configuration.api_key.get("BearerToken"), self.configuration.cert_file


class Login:
    def __init__(self, first: Credentials, read_again: Callable[[], Awaitable[Credentials]] | None = None) -> None:
        self.host = first.configuration.host
        self._credentials = first
        self._read_again = read_again
        self._reading = asyncio.Lock()
        self._replaced_at = -math.inf

    async def credentials(self) -> Credentials:
        if time.time() >= self._credentials.renew_at:
            await self._renew(self._credentials)
        return self._credentials

    async def replace(self, refused: Credentials) -> bool:
        """Whether there are now other credentials to try."""
        is_hopeless = self._credentials is refused and time.monotonic() < self._replaced_at + _HOPELESS_SECONDS
        if not is_hopeless:
            await self._renew(refused)
            self._replaced_at = time.monotonic()
        return self._credentials.proof != refused.proof

    async def _renew(self, stale: Credentials) -> None:
        """Callers that come together share one run of a plugin."""
        if self._read_again is None:
            return
        async with self._reading:
            if self._credentials is stale:
                fresh = await self._read_again()
                if fresh.configuration.host != self.host:
                    message = f"the kubeconfig's context now leads to {fresh.configuration.host}, not {self.host}"
                    raise RollyardError(f"{message}: run the command again")
                if any(stale.proof) and not any(fresh.proof):
                    # The loader has logged the plugin's own words.
                    raise RollyardError("the kubeconfig's credential plugin failed", ErrorCode.UNAVAILABLE)
                self._credentials = fresh


def pod_login() -> Login:
    """The library reads the service account's token again each minute."""
    from kubernetes.aio import config
    from kubernetes.aio.client import Configuration

    configuration = Configuration()
    config.load_incluster_config(client_configuration=configuration)  # type: ignore[no-untyped-call]
    return Login(Credentials(configuration))


async def kubeconfig_login(context: str | None) -> tuple[Login, str]:
    """Also gives the context's namespace."""
    first, chosen = await _read_kubeconfig(context, ErrorCode.NOT_FOUND)
    # By name, since `kubectl config use-context` may be run meanwhile.
    return Login(first, partial(_read_again, chosen["name"])), chosen["context"].get("namespace") or "default"


async def _read_again(context: str) -> Credentials:
    # Another program may be writing the file just now.
    credentials, _ = await _read_kubeconfig(context, ErrorCode.UNAVAILABLE)
    return credentials


async def _read_kubeconfig(context: str | None, failure: ErrorCode) -> tuple[Credentials, dict[str, Any]]:
    from kubernetes.aio import config
    from kubernetes.aio.client import Configuration

    configuration = Configuration()
    try:
        loader = await config.load_kube_config(  # type: ignore[no-untyped-call]
            context=context, client_configuration=configuration, persist_config=False
        )
        expiry = getattr(loader, "exec_plugin_expiry", None)
        return Credentials(configuration, expiry.timestamp() if expiry else math.inf), loader.current_context
    except Exception as error:  # The loader lets through whatever a bad file or a credential plugin raises.
        which = f"context {context!r}" if context else "current context"
        raise RollyardError(f"cannot use the kubeconfig's {which}: {error}", failure) from None
