"""Teams' keys. A team is a namespace."""

import re
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from pydantic import Field

from rollyard.schemas.base import JobName, Reply, Request

TeamRole = Literal["read", "train", "admin"]
TEAM_ROLES: tuple[TeamRole, ...] = get_args(TeamRole)
"""Each may do all that those before it may."""

TEAM_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
KEY_ID = re.compile(r"[0-9a-f]{12}")
MAX_KEYS_PER_NAMESPACE = 256


def claimed_id(key: str) -> str:
    """The id that a key, or its viewing key, says that it has."""
    return key.partition(".")[0].rpartition("-")[2]


class TeamCaller(NamedTuple):
    """A caller whose rights end at one namespace."""

    namespace: str
    role: TeamRole
    key_id: str | None = None
    """The stored key that it holds, if any."""
    user: str | None = None
    """Or else its name in Kubernetes."""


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
    """The id of the team's key, or the name of the Kubernetes user, that made it. Null for the admin key."""


class CreatedKey(TeamKey):
    key: str = Field(repr=False)
    """It cannot be shown again."""
