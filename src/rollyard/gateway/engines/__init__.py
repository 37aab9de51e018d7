"""How to ask each engine for token ids and logprobs, and how to read them from its replies. A file for each engine."""

from rollyard.gateway.endpoint import Refused
from rollyard.gateway.engines.api import EngineApi, Generation
from rollyard.gateway.engines.llamacpp import LlamaCpp
from rollyard.gateway.engines.openai import OpenAi
from rollyard.gateway.engines.replies import Segment, Tokens, usage
from rollyard.gateway.engines.sglang import SgLang
from rollyard.gateway.engines.vllm import Vllm
from rollyard.schemas.registry import Engine

__all__ = ["ENGINES", "EngineApi", "Generation", "Refused", "Segment", "Tokens", "usage"]

ENGINES: dict[Engine, EngineApi] = {"vllm": Vllm(), "sglang": SgLang(), "llamacpp": LlamaCpp(), "openai": OpenAi()}
