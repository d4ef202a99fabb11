"""Configures logging, as text or JSON, for every process. Log lines about a request carry its trace id."""

import json
import logging
import os
from datetime import UTC, datetime

from daybreak_core.settings import LogFormat

# This logger has a record for each request. That would crowd a terminal, so only the JSON format shows them.
REQUEST_LOG = "gateway.requests"
CHATTY_LIBRARIES = ("asyncio", "filelock", "grpc", "httpcore", "httpx", "httpx2", "PIL", "redis")
# These show only errors. They warn on each retry of an export, and quote each malformed trace header.
CHATTIER_LIBRARIES = (
    "opentelemetry.exporter.otlp.proto.grpc.exporter",
    "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "opentelemetry.trace.span",
)


def configure_logging(role: str, form: LogFormat = "text") -> None:
    """Send this process's log to standard error, labelled with `role`. Call it before importing gRPC.

    This replaces the root logger's handlers and quiets noisy libraries. Only the JSON format includes the
    gateway's line for each request.
    """
    # gRPC's core reads this when it is imported. Otherwise it prints a line whenever a peer stops.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(role) if form == "json" else _TextFormatter(role))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(form == "json")
    logging.getLogger(REQUEST_LOG).setLevel(logging.INFO if form == "json" else logging.WARNING)
    for name in CHATTY_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in CHATTIER_LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)


def logs_json() -> bool:
    """Return whether the log is JSON, in which case standard error must not get a progress bar."""
    return any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.getLogger().handlers)


class _TextFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)-7s {role}[{os.getpid()}] %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line, ids = super().formatMessage(record), _current_ids()
        return f"{line} trace_id={ids['trace_id']}" if ids else line


class _JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
            **_current_ids(),
        }
        if attributes := getattr(record, "attributes", None):
            fields["attributes"] = dict(attributes)
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def _current_ids() -> dict[str, str]:
    """Return the ids of the current trace and span, or an empty dict outside a span."""
    from opentelemetry import trace  # Slow to import, and most commands never log.

    span = trace.get_current_span().get_span_context()
    return {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"} if span.is_valid else {}
