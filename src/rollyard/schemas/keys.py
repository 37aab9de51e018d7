"""Teams' keys. A team is a namespace."""

import re
from datetime import datetime
from typing import Literal, get_args

from pydantic import Field

from rollyard.schemas.base import JobName, Reply, Request

TeamRole = Literal["read", "train", "admin"]
TEAM_ROLES: tuple[TeamRole, ...] = get_args(TeamRole)
"""Each may do all that those before it may."""

KEY_ID = re.compile(r"[0-9a-f]{12}")
MAX_KEYS_PER_NAMESPACE = 256


def claimed_id(key: str) -> str:
    """The id that a key, or its viewing key, says that it has."""
    return key.partition(".")[0].rpartition("-")[2]


class KeySettings(Request):
    name: JobName
    """Says who or what holds the key. Two keys may have the same."""
    role: TeamRole


class TeamKey(Reply):
    """What is known of a key, which is not the key itself."""

    id: str
    name: str
    namespace: str
    role: TeamRole
    created_at: datetime
    created_by: str | None = None
    """The id of the team's key that made it, if one did."""


class CreatedKey(TeamKey):
    key: str = Field(repr=False)
    """It cannot be shown again."""
