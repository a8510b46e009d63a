"""Gives each request an id and a record, and reports the record when the request is over."""

import re
import uuid
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...telemetry.latency import CallRecord

_SAFE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


class Recording:
    """The middleware that keeps each request's `CallRecord`."""

    def __init__(self, app: ASGIApp, reporters: Sequence[Callable[[CallRecord], None]]) -> None:
        self._app, self._reporters = app, reporters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        record = CallRecord(
            id=given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex,
            traceparent=headers.get("traceparent"),
            method=scope["method"],
        )
        scope["state"] = {**scope.get("state", {}), "record": record, "owner": ""}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
                if (
                    count := sum(len(job.warnings) for job in record.jobs)
                ) and record.status == 200:
                    message["headers"].append((b"x-tokenmill-warnings", b"%d" % count))
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # The route's pattern, since the path itself is the caller's text.
            record.route = getattr(scope.get("route"), "path", "-")
            for report in self._reporters:
                report(record)
