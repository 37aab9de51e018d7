"""Base classes and small types for the models."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

JsonObject = dict[str, Any]
Stage = Literal["agent", "verifier"]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
JobName = Annotated[str, Field(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=63)]
Namespace = Annotated[str, Field(min_length=1, max_length=253)]
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][-._A-Za-z0-9]*$", max_length=63)]


def _null_as_nan(value: Any) -> Any:
    """JavaScript writes NaN and Infinity as null."""
    return math.nan if value is None else value


Metric = Annotated[float, Field(strict=True), BeforeValidator(_null_as_nan)]


def _only_sampling(fields: JsonObject) -> JsonObject:
    for name in ("model", "messages", "prompt", "n", "stream", "stream_options", "logprobs", "return_token_ids"):
        if name in fields:
            raise ValueError(f"{name} is the agent's or the gateway's to set, and cannot be overridden")
    return fields


Sampling = Annotated[JsonObject, AfterValidator(_only_sampling)]


class Reply(BaseModel):
    """What the server sends. Unknown fields are ignored, so that an older client can read a newer server."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Request(BaseModel):
    """What the server accepts. An unknown field is a mistake, so it is refused."""

    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid", ser_json_inf_nan="constants")


class Manifest(Request):
    """A part of a Kubernetes resource: camelCase in files and on the wire, snake_case in Python."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True)
