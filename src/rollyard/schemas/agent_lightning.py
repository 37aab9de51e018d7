"""What Agent Lightning 1.0's trainer and agents send. As on its own server, unknown fields are ignored."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject, Number

ROOT = "/v1/agent-lightning"
ATTEMPT_ID = "0"
"""Its server never retries, so hooks and agents may count on this id. We show only a rollout's last attempt."""
MODEL_REQUEST = "model_request"
REWARD = "reward"
# Linux starts no program with a variable of 128 KiB.
_MAX_VARIABLE_BYTES = 120 << 10
_NUMBER: TypeAdapter[float] = TypeAdapter(Number)


class NewRollout(BaseModel):
    """Its `config`, which names a class or a Kubernetes Job, is never read: the job says what runs."""

    input: JsonObject
    is_train: bool = True
    metadata: JsonObject | None = None
    rollout_id: Annotated[str, Field(pattern=r"^[A-Za-z0-9][-._:A-Za-z0-9]*$", max_length=200)] | None = None


class NewEvent(BaseModel):
    event_type: str = Field(min_length=1, max_length=1024)
    data: JsonObject = {}

    @model_validator(mode="after")
    def _can_be_trusted(self) -> Self:
        if self.event_type == MODEL_REQUEST:
            raise ValueError("only the gateway records a model_request: call the model at AGL_OPENAI_BASE_URL")
        if self.event_type == REWARD:
            try:
                _NUMBER.validate_python(self.data.get("value"))
            except ValidationError:
                raise ValueError("a reward's data.value must be a finite number") from None
        return self


class ModelServer(BaseModel):
    model: str
    endpoint: str


class NewPause(BaseModel):
    reason: str | None = Field(None, max_length=1024)


def mapped_variables(agents_row: bytes, env_map: dict[str, str]) -> dict[str, str]:
    """Raises ValueError if the row cannot give one of them."""
    row = jsontext.loads(agents_row)
    variables = {}
    for name, source in env_map.items():
        value = _follow(row, source, name) if source.split(".")[0] == "input" else source
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if "\0" in text or len(text.encode()) > _MAX_VARIABLE_BYTES:
            raise ValueError(
                f"{source!r} in agentLightning.envMap cannot be the variable {name}, which holds at most "
                f"{_MAX_VARIABLE_BYTES >> 10} KiB and no NUL; have the agent read it from ROLLYARD_INPUT_FILE"
            )
        variables[name] = text
    return variables


def _follow(row: JsonObject, path: str, name: str) -> Any:
    value: Any = row
    for part in path.split(".")[1:]:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict) or part not in value:
            raise ValueError(f"{path!r}, which agentLightning.envMap names for {name}, is missing or is a hidden field")
        value = value[part]
    return value
