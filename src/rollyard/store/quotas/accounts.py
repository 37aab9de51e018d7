"""What a job's own fields say of its namespace's quota. Pure."""

from collections.abc import Mapping
from typing import NamedTuple, Self

FIELDS = ["name", "namespace", "finished_at", "bytes", "others_bytes", "quota"]


class Account(NamedTuple):
    namespace: str | None
    is_finished: bool
    own_bytes: int
    others_bytes: int
    """What the namespace's other jobs held when this one was last told."""
    quota: int
    """0 is none."""

    @classmethod
    def parse(cls, fields: Mapping[str, str]) -> Self:
        numbers = (int(fields.get(name, 0)) for name in ("bytes", "others_bytes", "quota"))
        return cls(fields.get("namespace"), "finished_at" in fields, *numbers)

    @property
    def is_full(self) -> bool:
        """As `quota_reached` has it in the scripts."""
        return 0 < self.quota <= self.own_bytes + self.others_bytes
