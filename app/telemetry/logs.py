"""The log: readable or JSON, with one line for each request and never a prompt, reply or key."""

import json
import logging
import time
from datetime import datetime, timezone

from .latency import CallRecord

logger = logging.getLogger("tokenmill.requests")
_POLLED = frozenset({"/health", "/live", "/ping", "/metrics", "/info"})
_WITH_OWN_HANDLERS = ("transformers", "huggingface_hub")


class _Readable(logging.Formatter):
    """The format for people: the time, the level, the message, and `key=value` fields."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = "".join(f" {key}={value}" for key, value in getattr(record, "fields", {}).items())
        return (
            f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {record.message}{fields}"
        )


class _Json(logging.Formatter):
    """The format for machines: one JSON object a line."""

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, timezone.utc).isoformat()
        line = {"time": when, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


class _Logger(logging.Logger):
    """A logger whose records get our format, even in libraries that add handlers when imported."""

    def callHandlers(self, record: logging.LogRecord) -> None:  # noqa: N802
        is_foreign = self.name.partition(".")[0] in _WITH_OWN_HANDLERS
        logging.Logger.callHandlers(logging.root if is_foreign else self, record)


def configure_logging(level: str, as_json: bool) -> None:
    logging.setLoggerClass(_Logger)
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Readable())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("tokenmill").setLevel(level.upper())


def log_call(call: CallRecord) -> None:
    def since_arrival(moment: float) -> float:
        return round(1000 * (moment - call.arrived), 1)

    fields: dict[str, object] = {"request_id": call.id, "status": call.status}
    if clocks := [job.latency for job in call.jobs]:
        fields["prompt_tokens"] = sum(job.prompt_tokens for job in call.jobs)
        fields["generated_tokens"] = sum(clock.tokens for clock in clocks)
        if waits := [clock.started - clock.queued for clock in clocks if clock.started]:
            fields["queue_ms"] = round(1000 * min(waits), 1)
        if firsts := [clock.first_token for clock in clocks if clock.first_token]:
            fields["first_token_ms"] = since_arrival(min(firsts))
    fields["total_ms"] = since_arrival(time.monotonic())
    if call.failure:
        fields["failure"] = call.failure
    polled = call.route in _POLLED or (call.method, call.route) == ("GET", "/")
    level = logging.DEBUG if polled else logging.INFO
    logger.log(level, "%s %s", call.method, call.route, extra={"fields": fields})
