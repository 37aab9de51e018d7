"""What the server asks Kubernetes, and how often. tests/e2e/test_identity.py asks a real one."""

import asyncio
import base64
import json

import pytest

from rollyard.kube.api import KubeError
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.server.identity import answers
from rollyard.server.identity.reviews import Reviews

EDIT = {"list", "create", "patch", "delete"}
TRAINER = "system:serviceaccount:team-a:trainer"


class Kubernetes:
    """A token that starts with `good` is the trainer's. It knows nothing of audiences."""

    def __init__(self):
        self.now = 0
        self.asked = []
        self.verbs = EDIT
        self.failure = None

    async def create(self, _, review):
        spec = review["spec"]
        self.asked.append(spec)
        await asyncio.sleep(0)
        if self.failure:
            raise KubeError("no", self.failure)
        if review["kind"] == "TokenReview":
            user = {"username": "ana" if spec["token"] == "good-person" else TRAINER, "groups": ["lab"]}
            return {"status": {"authenticated": spec["token"].startswith("good"), "user": user}}
        wanted = spec["resourceAttributes"]
        allowed = spec["groups"] == ["lab"] and wanted["namespace"] != "team-b" and wanted["verb"] in self.verbs
        return {"status": {"allowed": allowed}}


@pytest.fixture
def kubernetes():
    return Kubernetes()


@pytest.fixture
def reviews(kubernetes):
    return Reviews(kubernetes, ["team-a", "team-b"], lambda: kubernetes.now)


async def outcome(reviews, token, namespace=None):
    try:
        caller = await reviews.identify(token, namespace)
        return caller and (caller.namespace, caller.role)
    except RollyardError as error:
        return error.code


@pytest.mark.parametrize(
    ("verbs", "expected"),
    [
        ({"list"}, ("team-a", "read")),
        (EDIT, ("team-a", "train")),
        *((EDIT - {verb}, ("team-a", "read")) for verb in ("create", "patch", "delete")),
        (EDIT | {"administer"}, ("team-a", "admin")),
        ({"list", "administer"}, ("team-a", "read")),
        ({"create", "administer"}, ErrorCode.FORBIDDEN),
    ],
)
async def test_verbs_give_roles(kubernetes, reviews, verbs, expected):
    kubernetes.verbs = verbs
    assert await outcome(reviews, "good") == expected


async def test_the_namespace_must_be_watched_and_allowed(reviews):
    assert await outcome(reviews, "good-person", "team-a") == ("team-a", "train")
    assert (await reviews.identify("good-person", "team-a")).user == "ana"
    assert await outcome(reviews, "good-person") == ErrorCode.INVALID
    for namespace in ("team-b", "unwatched", "*"):
        assert await outcome(reviews, "good", namespace) == ErrorCode.FORBIDDEN


async def test_an_answer_is_shared_and_kept_briefly(kubernetes, reviews):
    assert set(await asyncio.gather(*(outcome(reviews, "good") for _ in range(500)))) == {("team-a", "train")}
    assert len(kubernetes.asked) == 6
    kubernetes.verbs = {"list"}
    assert await outcome(reviews, "good") == ("team-a", "train")
    kubernetes.now += answers.KEPT_SECONDS
    assert await outcome(reviews, "good") == ("team-a", "read")


@pytest.mark.parametrize("failure", [ErrorCode.UNAVAILABLE, ErrorCode.UNAUTHORIZED, ErrorCode.FORBIDDEN])
async def test_a_review_that_fails_is_an_outage_and_not_a_wrong_key(kubernetes, reviews, failure):
    kubernetes.failure = failure
    assert {await outcome(reviews, "good") for _ in range(20)} == {ErrorCode.UNAVAILABLE}
    assert len(kubernetes.asked) == 1
    kubernetes.failure = None
    kubernetes.now += answers.FAILURE_SECONDS
    assert await outcome(reviews, "good") == ("team-a", "train")


async def test_wrong_keys_cost_few_reviews_and_shut_no_known_caller_out(kubernetes, reviews):
    await outcome(reviews, "good")
    kubernetes.now += answers.KEPT_SECONDS
    kubernetes.asked.clear()
    outcomes = await asyncio.gather(*(outcome(reviews, f"wrong-{number}") for number in range(2000)))
    assert len(kubernetes.asked) == outcomes.count(None) == answers.BURST
    assert await outcome(reviews, "good") == ("team-a", "train")
    assert await outcome(reviews, "good-new") == ErrorCode.UNAVAILABLE
    kubernetes.now += 1
    assert await outcome(reviews, "good-new") == ("team-a", "train")


async def test_right_tokens_do_not_use_up_the_allowance(reviews):
    assert {await outcome(reviews, f"good-{number}") for number in range(3 * answers.BURST)} == {("team-a", "train")}


@pytest.mark.parametrize("key", ["", "good key", "good\xff", "good" * 5000])
async def test_what_cannot_be_a_token_costs_no_review(kubernetes, reviews, key):
    assert await outcome(reviews, key) is None
    assert not kubernetes.asked


async def test_an_audience_that_kubernetes_does_not_confirm_is_refused(kubernetes, reviews):
    claims = base64.urlsafe_b64encode(json.dumps({"aud": ["rollyard"]}).encode()).decode().rstrip("=")
    assert await outcome(reviews, f"good.{claims}.signature") is None
    assert kubernetes.asked[0]["audiences"] == ["rollyard"]
