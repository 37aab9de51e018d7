"""The model registry's entries."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from rollyard.schemas.base import Manifest, ModelName, Namespace, Reply, Request
from rollyard.schemas.records import LogprobsKind
from rollyard.schemas.runner import Wait

Engine = Literal["vllm", "sglang", "llamacpp", "openai"]
MAX_VERSION = 10**12


def _base_url(url: str) -> str:
    parts = urlsplit(url.rstrip("/"))
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query or parts.fragment:
        raise ValueError("must be a URL such as http://localhost:8000/v1")
    if parts.username or parts.password:
        raise ValueError("must hold no credentials: use apiKey or apiKeyEnv")
    return parts._replace(path=parts.path or "/v1").geturl()


def full_name(name: str, namespace: str | None) -> str:
    """Tells apart the models of one name, in Redis, the log and the metrics. No model's own name has a slash."""
    return f"{namespace}/{name}" if namespace else name


class Model(Manifest):
    """Where the model that jobs know by `name` is served."""

    name: ModelName
    endpoints: list[Annotated[str, AfterValidator(_base_url)]] = Field(min_length=1)
    """One base URL for each replica. One without a path gets /v1."""
    engine: Engine = "vllm"
    """How to ask for token ids. Calls to `openai` are recorded, but are not trainable."""
    served_name: str | None = None
    """The engine's own name for the model. By default, what the endpoint's /v1/models lists."""
    adapter: str | None = None
    """The name of a LoRA that the engine has loaded, to sample from in place of the base model."""
    tokenizer: str | None = None
    """A Hugging Face id, or a folder on the server. With one, the gateway renders prompts and sends the engine ids."""
    routed_experts: bool = False
    """Record the experts that each token was routed to. The engine must have been started to report them."""
    logprobs_kind: LogprobsKind | None = None
    """What the engine was started to report, if that is not its default. It labels the steps, and changes no number."""
    api_key: str | None = Field(None, repr=False, pattern=r"^[!-~]+$")
    """The endpoint's key. It is kept in Redis and never shown."""
    api_key_env: str | None = None
    """In place of apiKey: the variable in the server's environment that holds the key."""
    namespace: Namespace | None = None
    """The team whose model it is. One with none is the release's, which jobs of any namespace can call."""

    @property
    def full_name(self) -> str:
        return full_name(self.name, self.namespace)

    @model_validator(mode="after")
    def _takes_ids(self) -> Self:
        if self.tokenizer and self.engine == "openai":
            raise ValueError("tokenizer needs an engine that takes token ids: vllm, sglang or llamacpp, not openai")
        return self


class UpdateEnd(Request):
    version: int | None = Field(None, ge=0, le=MAX_VERSION, strict=True)
    """The version that is now loaded; null abandons the update."""
    rolled_back: bool = False
    """Allows a lower version than the model's. Consumers then drop the groups of the versions above it."""


class UpdateHold(UpdateEnd):
    """With the version that is to come, so that one that would be refused is never loaded."""

    wait_seconds: Wait = 0
    interrupt: bool = False
    """Stop the generations in flight, which go on under the new weights, in place of waiting for them."""


class UpdateState(Reply):
    ready: bool
    """No call is in flight and new ones are held, so the weights can be loaded."""
    renew_seconds: float
    """How often to repeat the request, to keep the hold."""


class PolicyVersion(Reply):
    version: int
