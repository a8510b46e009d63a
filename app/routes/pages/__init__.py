"""The docs UI and the playground. Neither loads anything from another host."""

from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from ...errors import NotFoundError
from ...service.defaults import merge
from ...service.parameters import Parameters
from ..bodies import HostDependency

router = APIRouter(include_in_schema=False)

_PLAYGROUND = Path(__file__).with_name("playground")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".png": "image/png"}
_FILES = {
    path.relative_to(_PLAYGROUND).as_posix(): path
    for path in _PLAYGROUND.rglob("*")
    if path.suffix in _TYPES
}
_FRESH = {"cache-control": "no-cache"}  # so that an upgrade leaves no mixture of old and new files
_HEADERS = _FRESH | {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "x-dns-prefetch-control": "off",  # a browser would look up the host of each link in a reply
}


def _file(path: Path, headers: dict[str, str] | None = None) -> Response:
    """Read it whole. A `FileResponse` leaves its file open if the request's task is cancelled."""
    return Response(path.read_bytes(), headers=headers, media_type=_TYPES[path.suffix])


@router.get("/docs/")
@router.get("/playground/")
def without_slash(request: Request) -> Response:
    """The pages' relative addresses need it gone. This one is relative too, for a proxy's sake."""
    return RedirectResponse(f"../{request.url.path.split('/')[-2]}")


@router.get("/playground")
def playground() -> Response:
    return playground_file("index.html")


@router.get("/playground/{name:path}")
def playground_file(name: str) -> Response:
    if name not in _FILES:
        raise NotFoundError("the playground has no such file")
    return _file(_FILES[name], _HEADERS)


@router.get("/caller")
def caller(request: Request) -> dict[str, str]:
    """The name of the request's key, under which the playground files its chats."""
    return {"name": request.state.owner}


@router.get("/fixed-defaults")
def fixed_defaults(host: HostDependency) -> dict[str, bool]:
    """What GENERATION_DEFAULTS has fixed, and so a memory's answer or a translation cannot change.

    `/info` has the merged defaults, from which the playground could not tell what is in effect.
    """
    given = Parameters.model_validate(host.settings.generation_defaults)
    merged = merge(given, [])
    return {
        "decoding": bool(merged.do_sample) or merged.num_beams != 1,
        "limit": bool(given.max_new_tokens or given.max_length),
    }


@router.get("/docs")
def docs() -> Response:
    return _file(_PLAYGROUND.with_name("docs.html"), _FRESH)


@router.get("/docs/{name}")
def asset(name: Literal["swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"]) -> Response:
    return _file(Path(str(files("fastapi_swagger") / "resources" / name)))


@router.get("/api-doc/openapi.json")
def schema_where_tgi_has_it(request: Request) -> Any:
    return request.app.openapi()
