"""The standard OTEL_* variables: those that Daybreak reads itself, and checks of those that the SDK reads.

OpenTelemetry's specification says to warn of a value that cannot be used, and to ignore it. The SDK instead
raises on some, skips others in silence, and quotes a malformed header, key and all, in the log.
"""

import contextlib
import logging
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from daybreak_core.errors import SetupError
from daybreak_core.text import read_text

logger = logging.getLogger(__name__)

_OTLP_PREFIXES = ("OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_")
_SAMPLERS = tuple(
    f"{prefix}{name}"
    for prefix in ("parentbased_", "")
    for name in ("always_on", "always_off", "traceidratio")
)
_PROPAGATORS = {"tracecontext", "baggage", "none"}
_HEADER = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+\s*=[ !#-+\--:<-\[\]-~]*)?", re.ASCII)
_FILES = ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")
_BATCHING = ("SCHEDULE_DELAY", "EXPORT_TIMEOUT", "MAX_QUEUE_SIZE", "MAX_EXPORT_BATCH_SIZE")
_DEFAULT_QUEUE_SIZE, _DEFAULT_BATCH_SIZE = 2048, 512
_LIMITS = (
    *(f"{owner}ATTRIBUTE_COUNT" for owner in ("", "SPAN_", "EVENT_", "LINK_")),
    *(f"{owner}ATTRIBUTE_VALUE_LENGTH" for owner in ("", "SPAN_")),
    "SPAN_EVENT_COUNT",
    "SPAN_LINK_COUNT",
)


def export_protocol() -> str | None:
    """None if no spans are to be sent. An endpoint is enough to turn that on."""
    exporters = _listed("OTEL_TRACES_EXPORTER") or {"otlp" if _value(_otlp("ENDPOINT")) else "none"}
    if "otlp" not in exporters or _value("OTEL_SDK_DISABLED").lower() == "true":
        return None
    return _value(_otlp("PROTOCOL")).lower() or "http/protobuf"


def continues_callers() -> bool:
    return (names := _listed("OTEL_PROPAGATORS")) == set() or "tracecontext" in names


def compression() -> str:
    return _value(_otlp("COMPRESSION")).lower() or "none"


def tls_texts() -> list[bytes | None]:
    """In PEM: the authority's certificate, the client's key and the client's certificate."""
    return [
        read_text(Path(_value(name)), name).encode() if _value(name) else None for name in map(_otlp, _FILES)
    ]


def check_variables() -> None:
    """Remove each value that cannot be used from the environment, with a warning that names its variable.

    Only a certificate that cannot be used stops the start, since the specification has no default for it.
    """
    _strip_values()
    _keep_valid_items("OTEL_PROPAGATORS", "tracecontext, baggage or none", _one_of(*_PROPAGATORS))
    for name in _LIMITS:
        _check(f"OTEL_{name}_LIMIT", "a whole number", lambda text: int(text) >= 0)
    _keep_valid_items("OTEL_TRACES_EXPORTER", "otlp or none", _one_of("otlp", "none"))
    _check_choice("OTEL_TRACES_SAMPLER", *_SAMPLERS)
    if _value("OTEL_TRACES_SAMPLER").lower().endswith("ratio"):
        _check("OTEL_TRACES_SAMPLER_ARG", "a number from 0 to 1", lambda text: 0 <= float(text) <= 1)
    if export_protocol():
        _check_exporter()
    if export_protocol():  # An unusable endpoint has turned it off.
        _, key, certificate = tls_texts()
        if bool(key) != bool(certificate):
            raise SetupError(
                f"{_otlp('CLIENT_KEY')} and {_otlp('CLIENT_CERTIFICATE')} go together. Give both."
            )


def _check_exporter() -> None:
    for prefix in _OTLP_PREFIXES:
        _check_choice(f"{prefix}PROTOCOL", "http/protobuf", "grpc")
    for prefix in _OTLP_PREFIXES:
        _check(f"{prefix}ENDPOINT", "a URL, such as http://collector:4318", _is_endpoint)
        _keep_valid_items(f"{prefix}HEADERS", "name=value, with the value URL-encoded", _HEADER.fullmatch)
        _check(f"{prefix}TIMEOUT", "a number of seconds", lambda text: 0 < float(text) < math.inf)
        _check_choice(f"{prefix}COMPRESSION", "gzip", "deflate", "none")
    for setting in _BATCHING:
        _check(f"OTEL_BSP_{setting}", "a whole number above 0", lambda text: int(text) > 0)
    queue_size = int(_value("OTEL_BSP_MAX_QUEUE_SIZE") or _DEFAULT_QUEUE_SIZE)
    if int(_value("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") or _DEFAULT_BATCH_SIZE) > queue_size:
        logger.warning("OTEL_BSP_MAX_EXPORT_BATCH_SIZE is lowered to OTEL_BSP_MAX_QUEUE_SIZE, its maximum.")
        os.environ["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"] = str(queue_size)


def _strip_values() -> None:
    """Strip whitespace and unset empty variables. The SDK misreads a value that ends in a newline."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        _set(name, _value(name))


def _set(name: str, value: str) -> None:
    if value:
        os.environ[name] = value
    else:
        os.environ.pop(name, None)


def _value(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp(setting: str) -> str:
    """Return the name of the variable that counts: the one for traces if it is set, else the general one."""
    own, general = (f"{prefix}{setting}" for prefix in _OTLP_PREFIXES)
    return own if _value(own) else general


def _listed(name: str) -> set[str]:
    return set(_value(name).lower().replace(",", " ").split())


def _is_endpoint(text: str) -> bool:
    """Return whether `text` is a collector's URL. gRPC also takes HOST:PORT."""
    url = urlsplit(text if "://" in text or export_protocol() != "grpc" else f"https://{text}")
    return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and " " not in text


def _one_of(*choices: str) -> Callable[[str], bool]:
    return lambda text: text.strip().lower() in choices


def _check_choice(name: str, *choices: str) -> None:
    _set(name, _value(name).lower())
    _check(name, f"{', '.join(choices[:-1])} or {choices[-1]}", _one_of(*choices))


def _check(name: str, wanted: str, is_valid: Callable[[str], bool]) -> None:
    """Unset the variable if its value is not valid. The warning leaves out the value, which may be a key."""
    with contextlib.suppress(ValueError):
        if not _value(name) or is_valid(_value(name)):
            return
    logger.warning("Ignoring %s, which must be %s.", name, wanted)
    _set(name, "")


def _keep_valid_items(name: str, wanted: str, is_valid: Callable[[str], object]) -> None:
    """Remove the invalid items from a comma-separated variable, and keep the others."""
    items = [item.strip() for item in _value(name).split(",") if item.strip()]
    kept = [item for item in items if is_valid(item)]
    if kept != items:
        logger.warning("Ignoring the items of %s that are not %s.", name, wanted)
    _set(name, ",".join(kept))
