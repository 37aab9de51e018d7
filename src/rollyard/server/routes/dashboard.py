"""The dashboard's files. They hold no data, so they need no key: the page sends one to the API."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import RedirectResponse

pages = APIRouter(include_in_schema=False)

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in (files("rollyard.server") / "dashboard").iterdir()}
_HEADERS = {
    # Were a model's text ever taken for markup, the browser would still run and load none of it.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@pages.get("/")
@pages.get("/ui")
async def open_dashboard() -> Response:
    # Relative, so that it also holds behind a proxy that adds a prefix.
    return RedirectResponse("ui/")


@pages.get("/ui/{name:path}")
async def get_dashboard_file(name: str) -> Response:
    name = name or "index.html"
    if name not in _FILES or (media_type := _TYPES.get(PurePath(name).suffix)) is None:
        raise HTTPException(404)
    return Response(_FILES[name].read_bytes(), media_type=media_type, headers=_HEADERS)
