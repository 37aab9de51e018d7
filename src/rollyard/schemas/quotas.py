"""What the jobs of each namespace may hold in Redis."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field

from rollyard.schemas.base import Namespace, Request


def _kubernetes_units(value: Any) -> Any:
    """Kubernetes writes `2Gi` for 2 GiB."""
    return f"{value}B" if isinstance(value, str) and value.endswith("i") else value


class Quota(Request):
    memory: Annotated[ByteSize, BeforeValidator(_kubernetes_units), Field(ge=1, le=1 << 50)] | None = None
    """The bytes of their tasks, steps, results and artifacts that have not been archived."""
    jobs: int | None = Field(None, ge=0)
    """How many jobs, finished ones included."""


class Quotas(Request):
    default: Quota = Quota()
    namespaces: dict[Namespace, Quota] = {}
    """Each overrides the fields of `default` that it has."""

    def of(self, namespace: str) -> Quota:
        own = self.namespaces.get(namespace, Quota())
        return self.default.model_copy(update={name: getattr(own, name) for name in own.model_fields_set})

    @property
    def limits_memory(self) -> bool:
        return any(quota.memory for quota in (self.default, *self.namespaces.values()))
