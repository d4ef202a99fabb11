"""Reads the few OTEL_* variables that the OpenTelemetry SDK leaves to its caller, such as the exporter.

The SDK reads all the others itself. It quotes a malformed value in its log, and a header may hold an API key,
so this module also redacts the SDK's log records.
"""

import logging
import os
import re
from pathlib import Path
from urllib.parse import unquote

from daybreak_core.errors import SetupError
from daybreak_core.text import read_text

logger = logging.getLogger(__name__)

# The values that Daybreak supports for the variables that it reads itself. Some take a comma-separated list.
# Other values are removed from the environment, because an unknown propagator makes importing FastAPI fail.
_CHOICES = {
    "OTEL_TRACES_EXPORTER": ("otlp", "none"),
    "OTEL_EXPORTER_OTLP_PROTOCOL": ("http/protobuf", "grpc"),
    "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": ("http/protobuf", "grpc"),
    "OTEL_PROPAGATORS": ("tracecontext", "baggage", "none"),
}


def check_variables() -> None:
    """Validate the OTEL_* environment variables, and start redacting their values from the SDK's log.

    Call this before the OpenTelemetry SDK reads any variable.

    This edits `os.environ`: values are stripped, empty ones are unset, and a malformed limit or an
    unsupported exporter, protocol or propagator is dropped with a warning. If export is on, an unreadable TLS
    file, or a client key or certificate without the other, raises a SetupError, since the OpenTelemetry
    specification has no default to fall back on for those.
    """
    logging.getLogger("opentelemetry").addHandler(_REDACTOR)
    for name, value in _variables().items():
        _set(name, value.strip())  # The SDK misreads an empty value, and one that ends in a newline.
    drop_malformed_limits()
    for name, choices in _CHOICES.items():
        given = _listed(name)
        if (supported := [item for item in given if item in choices]) != given:
            logger.warning("Ignoring the values of %s that are not among: %s.", name, ", ".join(choices))
        _set(name, ",".join(supported))
    if export_protocol():
        _, key, certificate = read_tls_files()
        if bool(key) != bool(certificate):
            names = _otlp_name("CLIENT_KEY"), _otlp_name("CLIENT_CERTIFICATE")
            raise SetupError(f"{' and '.join(names)} go together. Give both.")


def drop_malformed_limits() -> None:
    """Unset, with a warning, each OTEL_*_LIMIT variable that the SDK would reject.

    Call this before the SDK is imported, since the import itself raises for some of them.
    """
    for name, value in _variables().items():
        if name.endswith("_LIMIT") and not re.fullmatch("[0-9]*", value.strip()):
            logger.warning("Ignoring %s, which must be a whole number, 0 or more.", name)
            del os.environ[name]


def export_protocol() -> str | None:
    """Return the OTLP protocol with which to export spans, or None if export is off.

    Setting an OTLP endpoint variable is enough to turn export on, unless OTEL_TRACES_EXPORTER is `none` or
    OTEL_SDK_DISABLED is `true`.
    """
    exporters = _listed("OTEL_TRACES_EXPORTER") or ["otlp" if otlp_setting("ENDPOINT") else "none"]
    if "otlp" not in exporters or _listed("OTEL_SDK_DISABLED") == ["true"]:
        return None
    return otlp_setting("PROTOCOL") or "http/protobuf"


def propagates_trace_context() -> bool:
    """Return whether a request joins the trace that its `traceparent` header names."""
    propagators = _listed("OTEL_PROPAGATORS")
    return not propagators or "tracecontext" in propagators


def otlp_setting(suffix: str) -> str:
    """Return OTEL_EXPORTER_OTLP_TRACES_<suffix>, or else OTEL_EXPORTER_OTLP_<suffix>, or else ""."""
    return os.environ.get(_otlp_name(suffix), "")


def read_tls_files() -> list[bytes | None]:
    """Read the OTLP exporter's PEM files: [CA certificate, client key, client certificate].

    An item is None if its OTEL_* variable is not set.
    """
    return [
        read_text(Path(path), _otlp_name(suffix)).encode() if (path := otlp_setting(suffix)) else None
        for suffix in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")
    ]


def redact(text: str) -> str:
    """Return `text` with the value of each OTEL_* variable replaced by the variable's name.

    Each item of a comma-separated value, such as one header, is replaced too.
    """
    names = {
        form.strip().lower(): name
        for name, value in _variables().items()
        for item in value.split(",")
        for part in (item, item.partition("=")[2])  # A header, and its value alone.
        for form in (part, unquote(part), repr(unquote(part).strip())[1:-1])
        if form.strip()
    }
    if not names:
        return text
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?i)(?<!\w)(?:{values})(?!\w)", lambda match: f"${names.get(match[0].lower())}", text)


class _Redactor(logging.Handler):
    """Redacts the SDK's log records in place, before they propagate to the handlers that write them."""

    def emit(self, record: logging.LogRecord) -> None:
        cause = f" ({record.exc_info[1]!r})" if record.exc_info else ""  # A traceback could quote a value.
        record.msg, record.args, record.exc_info = redact(record.getMessage() + cause), None, None


_REDACTOR = _Redactor()


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}


def _set(name: str, value: str) -> None:
    if value:
        os.environ[name] = value
    else:
        os.environ.pop(name, None)


def _otlp_name(suffix: str) -> str:
    for_traces = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
    return for_traces if os.environ.get(for_traces) else f"OTEL_EXPORTER_OTLP_{suffix}"


def _listed(name: str) -> list[str]:
    return os.environ.get(name, "").lower().replace(",", " ").split()
