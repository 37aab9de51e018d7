"""The server's settings, each read from ROLLYARD_<NAME>."""

from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from rollyard.common.logs import Level
from rollyard.local.network import is_loopback
from rollyard.schemas.quotas import Quotas
from rollyard.schemas.registry import Model
from rollyard.schemas.spec import Sandboxes
from rollyard.store.redis.primary import Replication
from rollyard.store.servers.roles import Role


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ROLLYARD_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    fd: int | None = None
    """An inherited bound socket, in place of host and port."""
    workers: int = Field(1, ge=1, le=64)
    """How many processes share the port."""
    roles: Annotated[frozenset[Role], NoDecode] = Field(frozenset(get_args(Role)), min_length=1)
    separate_gateway: bool = False
    """Agents are sent to servers that have the role `gateway` and not `api`. Implied if this one has no gateway."""
    drain_seconds: int = Field(20, ge=0)
    """How long the calls in flight get to end, once the server has been told to stop."""
    lame_duck_seconds: int = Field(0, ge=0)
    """How long it goes on serving before that, with each reply closing its connection. To close an idle connection
    at once can cut a request that is on its way."""
    admin_key: str | None = Field(None, repr=False)
    read_key: str | None = Field(None, repr=False)
    identity_namespaces: list[str] | None = None
    """Accept Kubernetes tokens, for these namespaces. An empty list means every one. Only for a server in a pod."""
    redis_url: str = Field(repr=False, pattern=r"^(redis|rediss|unix)://")
    redis_password: str | None = Field(None, repr=False)
    redis_sentinels: Annotated[list[tuple[str, int]], NoDecode] = []
    """As host:port, with commas between. The URL's host is then the name by which they know the primary."""
    redis_sentinel_password: str | None = Field(None, repr=False)
    redis_min_replicas: int | None = Field(None, ge=0)
    """How many of Redis's replicas must have a write before it is acknowledged. By default 1 with Sentinels, else 0."""
    peers_host: str | None = None
    """A name that resolves to every server behind the same load balancer, ready or not."""
    models: list[Model] = []
    default_namespace: str | None = None
    """Of the jobs that were given none. Only for a server whose jobs are all of one namespace."""
    release_namespace: str | None = None
    """Where the server runs. To the admin key, the models of this namespace are the release's."""
    team_tokenizers: list[str] = []
    """Those that a team's model may name, beside the ones that the release's models have."""
    lease_seconds: float = Field(30, ge=0.5)
    archive_url: str | None = Field(None, repr=False, pattern=r"^(/|file:///|s3://)")
    archive_after_seconds: float = Field(600, ge=0)
    retention_seconds: float | None = Field(None, ge=0)
    quotas: Quotas = Quotas()
    """What the jobs of each namespace may hold in Redis."""
    sandbox_provider: Literal["operator", "local"] = "operator"
    """`local`: the server starts sandboxes itself, as processes with no isolation."""
    sandboxes: Sandboxes | None = None
    """Those that the admin key may start. By default none, or with the local provider any."""
    sandbox_namespace: str | None = None
    """Of the warm ones among those, and of any that names none. By default, `default_namespace`."""
    log_level: Level = "info"

    def replication(self) -> Replication:
        default = 1 if self.redis_sentinels else 0
        min_replicas = default if self.redis_min_replicas is None else self.redis_min_replicas
        return Replication(self.redis_sentinels, self.redis_sentinel_password, min_replicas)

    @field_validator("redis_sentinels", mode="before")
    @classmethod
    def _parse_addresses(cls, addresses: object) -> object:
        if not isinstance(addresses, str):
            return addresses
        parts = [urlsplit(f"//{address.strip()}") for address in addresses.split(",")]
        if not all(part.hostname and part.port for part in parts):
            raise ValueError("give each Sentinel as host:port, with commas between them")
        return [(part.hostname, part.port) for part in parts]

    @model_validator(mode="after")
    def _sentinels_need_a_name(self) -> Self:
        if self.redis_sentinels and not urlsplit(self.redis_url).hostname:
            raise ValueError("with Sentinels, ROLLYARD_REDIS_URL holds the primary's name, as in redis://mymaster")
        return self

    @field_validator("roles", mode="before")
    @classmethod
    def _split_at_commas(cls, roles: object) -> object:
        return [role.strip() for role in roles.split(",")] if isinstance(roles, str) else roles

    @field_validator("models")
    @classmethod
    def _models_are_the_releases(cls, models: list[Model]) -> list[Model]:
        if any(model.namespace for model in models):
            raise ValueError("these are the release's models; register a namespace's with `rollyard model add -n`")
        return models

    @model_validator(mode="after")
    def _local_sandboxes_are_private(self) -> Self:
        if self.sandbox_provider == "local" and not is_loopback(self.host):
            raise ValueError(f"local sandboxes run commands as this user, so the server cannot listen on {self.host}")
        return self

    @model_validator(mode="after")
    def _private_without_key(self) -> Self:
        if not self.admin_key and not is_loopback(self.host):
            raise ValueError(f"set ROLLYARD_ADMIN_KEY to listen on {self.host}: without a key only loopback is allowed")
        return self

    @model_validator(mode="after")
    def _read_key_restricts(self) -> Self:
        if self.read_key and self.admin_key in (None, "", self.read_key):
            raise ValueError("ROLLYARD_READ_KEY needs ROLLYARD_ADMIN_KEY to be set, and to differ from it")
        return self
