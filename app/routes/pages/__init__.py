"""The docs UI and the playground. Neither loads anything from another host."""

from importlib.resources import files
from typing import Any, Literal

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse

from ...settings import Settings

router = APIRouter(include_in_schema=False)

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


@router.get("/playground")
def playground() -> Response:
    page = files(__package__).joinpath("playground.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": _POLICY})


@router.get("/docs")
def docs() -> Response:
    # Relative addresses keep working behind a proxy that adds a prefix.
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="tokenmill API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="docs/favicon-32x32.png",
        swagger_ui_parameters={"validatorUrl": None, "defaultModelsExpandDepth": 0},
    )


@router.get("/docs/{name}")
def asset(name: Literal["swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"]) -> Response:
    return FileResponse(str(files("fastapi_swagger") / "resources" / name))


@router.get("/api-doc/openapi.json")
def schema_where_tgi_has_it(request: Request) -> Any:
    return request.app.openapi()


def fit_schema(app: FastAPI, settings: Settings) -> None:
    """Add what FastAPI cannot see, the API key, and drop its own 422 body, which we never send."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        for path in schema["paths"].values():
            for responses in (operation["responses"] for operation in path.values()):
                if responses.get("422", {}).get("description") == "Validation Error":
                    del responses["422"]
        for name in ("HTTPValidationError", "ValidationError"):
            schema["components"]["schemas"].pop(name, None)
        if settings.api_key:
            schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            schema["security"] = [{"key": []}]
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
