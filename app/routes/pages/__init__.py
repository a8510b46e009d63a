"""The docs UI and the playground. Neither loads anything from another host."""

from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from ...errors import NotFoundError

router = APIRouter(include_in_schema=False)

_PLAYGROUND = Path(__file__).with_name("playground")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FRESH = {"cache-control": "no-cache"}  # so that an upgrade leaves no mixture of old and new files
_HEADERS = _FRESH | {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'",
}


@router.get("/playground")
def playground() -> Response:
    return playground_file("index.html")


@router.get("/playground/{name}")
def playground_file(name: str) -> Response:
    for path in _PLAYGROUND.iterdir():
        if path.name == name and path.suffix in _TYPES:
            return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])
    raise NotFoundError("the playground has no such file")


@router.get("/caller")
def caller(request: Request) -> dict[str, str]:
    """The name of the request's key, under which the playground files its chats."""
    return {"name": request.state.owner}


@router.get("/docs")
def docs() -> Response:
    return FileResponse(_PLAYGROUND.with_name("docs.html"), headers=_FRESH, media_type="text/html")


@router.get("/docs/{name}")
def asset(name: Literal["swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"]) -> Response:
    return FileResponse(str(files("fastapi_swagger") / "resources" / name))


@router.get("/api-doc/openapi.json")
def schema_where_tgi_has_it(request: Request) -> Any:
    return request.app.openapi()
