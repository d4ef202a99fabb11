"""A standard variable is honoured, or ignored with a warning that gives its name and not its value."""

import os
import time

import pytest

from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import spare_port
from daybreak_core.telemetry.otel_variables import check_variables, export_protocol
from daybreak_core.telemetry.tracing import Tracing
from testkit.collector import PROTOCOLS, Collector
from testkit.mesh.processes import daybreak
from tests.certificates import certify

OTLP = "OTEL_EXPORTER_OTLP_"


@pytest.fixture(autouse=True)
def endpoint(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(f"{OTLP}ENDPOINT", f"http://127.0.0.1:{spare_port('127.0.0.1', '--port')}")


@pytest.mark.parametrize(
    ("variables", "protocol"),
    [
        ({}, "http/protobuf"),
        ({f"{OTLP}ENDPOINT": "", "OTEL_PROPAGATORS": "b3"}, None),
        ({f"{OTLP}ENDPOINT": "", "OTEL_TRACES_EXPORTER": "otlp"}, "http/protobuf"),
        ({"OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_SDK_DISABLED": "TRUE"}, None),
        ({f"{OTLP}PROTOCOL": "http/json", f"{OTLP}TRACES_PROTOCOL": "grpc"}, "grpc"),
        ({f"{OTLP}PROTOCOL": "grpc", f"{OTLP}ENDPOINT": "[::1]:4317"}, "grpc"),
        (
            {f"{OTLP}HEADERS": "a=Basic eA==, b-c=%2C,", "OTEL_PROPAGATORS": "tracecontext,baggage"},
            "http/protobuf",
        ),
    ],
)
def test_what_turns_export_on(monkeypatch, variables, protocol):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    check_variables()
    assert export_protocol() == protocol


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_PROPAGATORS", "tracecontext,b3"),
        ("OTEL_TRACES_SAMPLER", "sometimes"),
        ("OTEL_TRACES_SAMPLER_ARG", "10"),
        ("OTEL_TRACES_SAMPLER_ARG", "nan"),
        (f"{OTLP}PROTOCOL", "http/json"),
        (f"{OTLP}ENDPOINT", "127.0.0.1:4319"),
        (f"{OTLP}TRACES_ENDPOINT", "http://127.0.0.1:port"),
        (f"{OTLP}HEADERS", "Authorization: Bearer key"),
        (f"{OTLP}TIMEOUT", "10s"),
        (f"{OTLP}COMPRESSION", "zstd"),
        ("OTEL_BSP_SCHEDULE_DELAY", "5s"),
        ("OTEL_SPAN_EVENT_COUNT_LIMIT", "many"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_ignored_with_a_warning(monkeypatch, caplog, name, value):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv(name, value)
    Tracing("gateway", "gateway-1", "").close()
    assert name in caplog.messages[0] and value not in "".join(caplog.messages)
    assert export_protocol() == (None if name == f"{OTLP}ENDPOINT" else "http/protobuf")


def exported(monkeypatch, collector, variables):
    for name, value in (collector.variables | variables).items():
        monkeypatch.setenv(name, value)
    tracing = Tracing("gateway", "gateway-1", "")
    with tracing.span("work"):
        pass
    tracing.close()
    tracing.await_closed(time.monotonic() + 60)
    return [span.name for span in collector.spans()]


@pytest.mark.parametrize("compression", ["none", "deflate", "gzip", ""])
def test_each_compression_works_over_grpc(monkeypatch, compression):
    with Collector("grpc") as collector:
        assert exported(monkeypatch, collector, {f"{OTLP}COMPRESSION": compression}) == ["work"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("sampler", "names"), [("", ["work"]), ("always_off\n", [])])
def test_a_value_from_a_file_may_end_in_a_newline(monkeypatch, protocol, sampler, names):
    with Collector(protocol) as collector:
        variables = {name: f"{value}\n" for name, value in collector.variables.items() if OTLP in name}
        assert exported(monkeypatch, collector, variables | {"OTEL_TRACES_SAMPLER": sampler}) == names


def test_a_client_certificate_is_shown_over_grpc_and_needs_its_key(monkeypatch, tmp_path):
    ours = certify(tmp_path / "ours")
    files = {f"{OTLP}TRACES_CERTIFICATE": str(ours.authority), f"{OTLP}CLIENT_CERTIFICATE": str(ours.chain)}
    with Collector("grpc", certificate=ours) as collector:
        with pytest.raises(SetupError, match="go together"):
            exported(monkeypatch, collector, files)
        assert exported(monkeypatch, collector, files | {f"{OTLP}CLIENT_KEY": str(ours.key)}) == ["work"]


def test_spans_are_exported_despite_values_that_are_ignored(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "512")
    variables = {
        "OTEL_BSP_MAX_QUEUE_SIZE": "8",
        "OTEL_PROPAGATORS": "tracecontext,b3",
        "OTEL_TRACES_EXPORTER": "zipkin,otlp",
    }
    with Collector("grpc") as collector:
        assert exported(monkeypatch, collector, variables) == ["work"]


def test_the_refusal_comes_before_the_model_is_read(monkeypatch, tmp_path):
    monkeypatch.setenv(f"{OTLP}CERTIFICATE", str(tmp_path / "missing.pem"))
    done = daybreak("serve", tmp_path)
    assert done.returncode == 1 and f"{OTLP}CERTIFICATE" in done.stderr and "Traceback" not in done.stderr
