"""Teams' keys. A team is a namespace."""

from typing import Literal, get_args

TeamRole = Literal["read", "train", "admin"]
TEAM_ROLES: tuple[TeamRole, ...] = get_args(TeamRole)
"""Each may do all that those before it may."""
