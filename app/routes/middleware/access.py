"""Lets in callers with an API key or, where there are no keys, all but other sites' pages."""

import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import ForbiddenError, UnauthorizedError
from ...settings import Settings
from ..errors import error_response

SAGEMAKER_HEADER = "x-amzn-sagemaker-custom-attributes"  # it strips `Authorization`
_PROBES = frozenset({"/health", "/live", "/ping", "/metrics"})
_PAGES = re.compile(r"/|/(playground|docs)(/.*)?|/openapi\.json|/api-doc/openapi\.json")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def needs_key(method: str, path: str) -> bool:
    return path not in _PROBES and not (method == "GET" and _PAGES.fullmatch(path))


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()  # of one length, which then gives nothing away


class Access:
    """The middleware that checks who is calling, and notes the owner of the key."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._origins = app, settings.cors_allow_origin
        self._keys = [(_digest(key.encode()), name) for key, name in settings.api_keys.items()]
        self._local_only = is_loopback(settings.hostname)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                self._check(scope)
            except (UnauthorizedError, ForbiddenError) as error:
                return await error_response(scope, error)(scope, receive, send)
        await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        headers, path = Headers(scope=scope), scope["path"].removeprefix(scope.get("root_path", ""))
        if not self._keys:
            self._check_site(headers)
        elif needs_key(scope["method"], path):
            scope["state"]["owner"] = self._owner(headers)

    def _owner(self, headers: Headers) -> str:
        given = headers.get("authorization") or headers.get(SAGEMAKER_HEADER, "")
        scheme, _, secret = given.partition(" ")
        offered = _digest(secret.strip().encode("latin-1"))
        names = [name for key, name in self._keys if hmac.compare_digest(key, offered)]
        if scheme.lower() != "bearer" or not names:
            raise UnauthorizedError(
                "send a valid API key, as `Authorization: Bearer <key>`, "
                "or through SageMaker as the CustomAttributes `Bearer <key>`"
            )
        return names[0]

    def _check_site(self, headers: Headers) -> None:
        """Refuse other sites. A page can send to loopback, and by DNS rebinding also read it."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if self._local_only and not is_loopback(re.sub(r":\d*$", "", host)):
            raise ForbiddenError(
                "this server answers only to localhost; behind a proxy, set API_KEY or HOSTNAME"
            )
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & {*self._origins}:
            raise ForbiddenError("this `Origin` is not in CORS_ALLOW_ORIGIN")
