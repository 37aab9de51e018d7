"""The operator's settings, which the chart gives as ROLLYARD_ variables."""

from pydantic import SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from rollyard.common.logs import Level


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ROLLYARD_")

    url: str
    """The server, as pods in any namespace reach it."""
    admin_key: SecretStr
    platform_image: str
    platform_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[str] = []
    namespaces: list[str] = []
    """Empty means all."""
    release_namespace: str = "default"
    """Where a sandbox goes that names no namespace."""
    role: str = "rollyard"
    """The name of the operator's Roles, or of its ClusterRole, which no other release shares."""
    ledger: str = ""
    """The ConfigMap that `Ledger` keeps. With none, as under a ClusterRole, every job gets a finalizer."""
    no_access_seconds: float = 600
    """How long the operator may lack its rights in an extra namespace before that namespace's jobs fail."""
    log_level: Level = "info"
