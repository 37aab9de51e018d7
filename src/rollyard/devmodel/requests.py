"""The request bodies. As in vLLM, unknown fields are ignored; known ones that would change the reply are refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator
from pydantic import Json as JsonText

from rollyard.devmodel.engine import Json, Sampling
from rollyard.schemas.errors import RollyardError

# Each field's only supported value.
_UNSUPPORTED = {
    "echo": False,
    "ignore_eos": False,
    "continue_final_message": False,
    "add_generation_prompt": True,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
    "logit_bias": {},
    "chat_template_kwargs": {},
    "response_format": {"type": "text"},
    "structured_outputs": None,
    "prompt_logprobs": None,
    "suffix": None,
}


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("the development server takes only text parts")
    return "\n".join(part["text"] for part in content)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _as_list(value)


class _Request(BaseModel):
    model: str | None = None
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = []
    stop_token_ids: list[int] = []
    stream: bool = False
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None}
        for name, supported in _UNSUPPORTED.items():
            if given.get(name, supported) != supported:
                raise ValueError(f"the development server does not support `{name}`; leave it out")
        return given

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no logprobs at all."""
        raise NotImplementedError

    def samplings(self, prompt_length: int, context_length: int) -> list[Sampling]:
        """One for each choice. As in vLLM, a reply ends where the context does."""
        if prompt_length >= context_length:
            raise RollyardError(
                f"This model's maximum context length is {context_length} tokens, "
                f"and the prompt has {prompt_length} input tokens, which leaves no room for a reply."
            )
        room = context_length - prompt_length
        seeds = [None if self.seed is None else self.seed + choice for choice in range(self.n)]
        return [
            Sampling(
                max_tokens=min(self.max_tokens or room, room),
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                seed=seed,
                stop=self.stop,
                top_logprobs=self.alternatives or 0,
                stop_token_ids=self.stop_token_ids,
            )
            for seed in seeds
        ]


class _Invocation(BaseModel):
    name: str
    arguments: Annotated[JsonText[Any], BeforeValidator(lambda text: text or "{}")]


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Invocation


class _Message(BaseModel):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[str, BeforeValidator(_join_parts)] = ""
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Function


class ChatRequest(_Request):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def model_post_init(self, context: Any) -> None:
        if self.stream:
            raise ValueError("the development server does not support `stream` for chat; leave it out")
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TextRequest(_Request):
    return_tokens_as_token_ids: bool = False
    prompt: Annotated[list[str] | list[list[int]], BeforeValidator(_as_prompts), Field(min_length=1)]
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)

    def model_post_init(self, context: Any) -> None:
        if self.stream and (self.n > 1 or len(self.prompt) > 1):
            raise ValueError("the development server supports `stream` only for one choice of one prompt")

    @property
    def alternatives(self) -> int | None:
        return self.logprobs
