"""What particular libraries need before a fork. None is imported for it."""

from __future__ import annotations

import gc
import os
import sys
from contextlib import suppress
from typing import Any

# What a library imports at its first call. A version that lacks one of these does without.
_LATE_IMPORTS = {
    "http.client": ["encodings.idna"],
    "httpx": ["httpcore"],
    "httpx2": ["httpcore2"],
    "openai": ["jiter", "openai.resources.chat.chat"],
    "anthropic": ["jiter", "anthropic.resources.messages.messages"],
}
# The packages of the pydantic models that a first reply is read into, whose schemas are built only then.
_LATE_SCHEMAS = ("openai._models", "openai.types.chat.chat_completion", "openai.types.completion_usage")
_TLS_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "SSLKEYLOGFILE")


def warm_up() -> None:
    """Do once what every attempt would do alike. It makes no client and no call."""
    for library, modules in _LATE_IMPORTS.items():
        if library in sys.modules:
            for name in modules:
                with suppress(Exception):
                    __import__(name)
    for name, module in list(sys.modules.items()):
        if name.startswith(_LATE_SCHEMAS):
            _build_schemas(module)
    if urllib := sys.modules.get("urllib.request"):
        # Its regular expressions are compiled for the first address that it reads.
        urllib.Request("http://localhost:1/")
        _make_tls_context("ssl", "_create_default_https_context")
    for httpx in ("httpx", "httpx2"):
        _make_tls_context(f"{httpx}._transports.default", "create_ssl_context", verify=True, cert=None, trust_env=True)


def keep_temporary_folders() -> None:
    """Or the first attempt to end would remove, from under all the others, those that the imports made."""
    if tempfile := sys.modules.get("tempfile"):
        for each in gc.get_objects():
            if type(each) is tempfile.TemporaryDirectory:
                each._finalizer.detach()


def _build_schemas(module: object) -> None:
    for each in list(vars(module).values()):
        if isinstance(each, type) and vars(each).get("__pydantic_complete__") is False:
            with suppress(Exception):
                each.model_rebuild()  # type: ignore[attr-defined]


def _make_tls_context(module_name: str, function: str, **usual: object) -> None:
    """Read the system's certificates now: clients do even for plain HTTP, and it takes longer than a call.

    The first usual call in each attempt gets its process's copy of this context. Any other makes a new one.
    """
    try:
        module = sys.modules[module_name]
        make = getattr(module, function)
        context = make(**usual)
    except Exception:
        return
    settings = [os.environ.get(name) for name in _TLS_VARIABLES]
    is_taken = False

    def take_or_make(*arguments: Any, **options: Any) -> Any:
        nonlocal is_taken
        if is_taken or arguments or options != usual or settings != [os.environ.get(name) for name in _TLS_VARIABLES]:
            return make(*arguments, **options)
        is_taken = True
        return context

    setattr(module, function, take_or_make)
