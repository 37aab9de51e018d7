"""Asking the API server whose a token is, and what its owner may do with RolloutJobs."""

import base64
import hashlib
import re
import time
from collections.abc import Callable, Collection

import orjson
import structlog

from rollyard.kube.api import GROUP, PLURAL, Cluster, in_cluster
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.keys import TEAM_NAMESPACE, TeamCaller, TeamRole
from rollyard.server.identity.answers import Answers

log = structlog.get_logger()

VERBS: dict[TeamRole, list[str]] = {"read": ["list"], "train": ["create", "patch", "delete"], "admin": ["administer"]}
"""A role needs its verbs and those before them. `administer` is ours: RBAC allows any word."""
AUDIENCE = "rollyard"
_ROLLOUT_JOBS = {"group": GROUP, "resource": PLURAL}
_TOKEN = re.compile(r"[!-~]{1,16384}")
_SERVICE_ACCOUNT = re.compile(r"system:serviceaccount:([^:]+):[^:]+")


class Reviews:
    def __init__(
        self, cluster: Cluster, namespaces: Collection[str], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`namespaces` are those that the release watches. None at all means every one."""
        self._cluster = cluster
        self._namespaces = namespaces
        self._users: Answers[JsonObject] = Answers(clock)
        self._roles: Answers[TeamRole] = Answers(clock)

    async def close(self) -> None:
        await self._cluster.close()

    async def identify(self, token: str, namespace: str | None) -> TeamCaller | None:
        """None if Kubernetes does not know the token."""
        if not _TOKEN.fullmatch(token):
            return None
        user = await self._users.get(hashlib.sha256(token.encode()).digest(), lambda: self._review_token(token))
        if user is None:
            return None
        name = user["user"]
        asked = namespace or _own_namespace(name)
        if not TEAM_NAMESPACE.fullmatch(asked) or (self._namespaces and asked not in self._namespaces):
            raise RollyardError(f"this server does not run the jobs of namespace {asked[:63]!r}", ErrorCode.FORBIDDEN)
        role = await self._roles.get((orjson.dumps(user), asked), lambda: self._review_access(user, asked))
        if role is None:
            message = f"{name} may not list {PLURAL}.{GROUP} in namespace {asked}: ask for a role there that may"
            raise RollyardError(message, ErrorCode.FORBIDDEN)
        return TeamCaller(asked, role, user=name)

    async def _review_token(self, token: str) -> JsonObject | None:
        """The user, in the fields of a SubjectAccessReview."""
        # No audience means the API server's own.
        audiences = [AUDIENCE] if AUDIENCE in _claimed_audiences(token) else []
        status = await self._review("authentication", "TokenReview", {"token": token, "audiences": audiences})
        if not status.get("authenticated") or not set(audiences) <= set(status.get("audiences", [])):
            return None
        user = dict(status["user"])
        user["user"] = user.pop("username")
        return user

    async def _review_access(self, user: JsonObject, namespace: str) -> TeamRole | None:
        held = None
        for role, verbs in VERBS.items():
            for verb in verbs:
                review = user | {"resourceAttributes": {"namespace": namespace, "verb": verb} | _ROLLOUT_JOBS}
                if not (await self._review("authorization", "SubjectAccessReview", review)).get("allowed"):
                    return held
            held = role
        return held

    async def _review(self, group: str, kind: str, spec: JsonObject) -> JsonObject:
        version = f"{group}.k8s.io/v1"
        review = {"apiVersion": version, "kind": kind, "spec": spec}
        try:
            return dict((await self._cluster.create(f"/apis/{version}/{kind.lower()}s", review)).get("status", {}))
        except RollyardError as error:
            # Even a 401 or a 403 is about the server's own account, and says nothing of the caller's key.
            log.warning("review_failed", kind=kind, reason=str(error))
            message = f"the server cannot check this key, since Kubernetes did not answer its {kind}; its log has more"
            raise RollyardError(message, ErrorCode.UNAVAILABLE) from None


def from_pod(namespaces: Collection[str]) -> Reviews:
    return Reviews(in_cluster(), namespaces)


def _own_namespace(name: str) -> str:
    if account := _SERVICE_ACCOUNT.fullmatch(name):
        return account[1]
    raise RollyardError(f"the rights of {name} depend on the namespace: name one, as with -n or ?namespace=")


def _claimed_audiences(token: str) -> list[object]:
    """Unverified. It only chooses which question to ask."""
    try:
        claimed = orjson.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["aud"]
    except (ValueError, LookupError, TypeError):
        return []
    return claimed if isinstance(claimed, list) else [claimed]
