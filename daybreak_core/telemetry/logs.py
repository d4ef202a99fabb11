"""One log format for every process. A record that is about a request carries its trace's id."""

import json
import logging
import os
from datetime import UTC, datetime

from daybreak_core.settings import LogFormat

# It has a record for each request, which would crowd a terminal.
REQUEST_LOG = "gateway.requests"
CHATTY_LIBRARIES = ("asyncio", "filelock", "grpc", "httpcore", "httpx", "httpx2", "PIL", "redis")
# They warn of each retry of an export, and quote each malformed header of a client's.
CHATTIER_LIBRARIES = ("opentelemetry.exporter", "opentelemetry.trace.span")


def configure_logging(role: str, form: LogFormat = "text") -> None:
    # gRPC's core reads this when it is imported. Otherwise it prints a line whenever a peer stops.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(role) if form == "json" else _Text(role))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(form == "json")
    logging.getLogger(REQUEST_LOG).setLevel(logging.INFO if form == "json" else logging.WARNING)
    for name in CHATTY_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in CHATTIER_LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)


def logs_json() -> bool:
    """Whether a program reads standard error, which then has no place for a progress bar."""
    return any(isinstance(handler.formatter, _Json) for handler in logging.getLogger().handlers)


class _Text(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)-7s {role}[{os.getpid()}] %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line, ids = super().formatMessage(record), _current_ids()
        return f"{line} trace_id={ids['trace_id']}" if ids else line


class _Json(logging.Formatter):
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
    from opentelemetry import trace  # Slow to import, and of no use to the client commands.

    span = trace.get_current_span().get_span_context()
    return {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"} if span.is_valid else {}
