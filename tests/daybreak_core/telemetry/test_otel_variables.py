"""Checks that a standard OTEL_* variable is honoured, or else reported by name and without its value."""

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
        ("OTEL_TRACES_SAMPLER", "Sometimes"),
        ("OTEL_TRACES_SAMPLER_ARG", "10"),
        ("OTEL_TRACES_SAMPLER_ARG", "nan"),
        (f"{OTLP}PROTOCOL", "http/json"),
        (f"{OTLP}HEADERS", "Authorization: Bearer key"),
        (f"{OTLP}TRACES_HEADERS", "a=b,Authorization: Bearer key"),
        (f"{OTLP}TIMEOUT", "10s"),
        (f"{OTLP}COMPRESSION", "zstd"),
        ("OTEL_BSP_SCHEDULE_DELAY", "5s"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-7"),
        ("OTEL_SPAN_EVENT_COUNT_LIMIT", "many"),
        ("OTEL_LINK_ATTRIBUTE_COUNT_LIMIT", "-7"),
    ],
)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_malformed_value_is_reported_by_name_and_never_quoted(monkeypatch, caplog, protocol, name, value):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    monkeypatch.setenv(f"{OTLP}PROTOCOL", protocol)
    monkeypatch.setenv(name, value)
    Tracing("gateway", "gateway-1", "").close()
    report = "\n".join(caplog.messages)
    assert name.removeprefix("OTEL_").removeprefix("BSP_").lower() in report.lower()
    assert value.rpartition(",")[2].lower() not in report.lower()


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
    variables = {
        "OTEL_BSP_MAX_QUEUE_SIZE": "many",
        "OTEL_SPAN_EVENT_COUNT_LIMIT": "many",
        "OTEL_PROPAGATORS": "tracecontext,b3",
        "OTEL_TRACES_EXPORTER": "zipkin,otlp",
    }
    with Collector("grpc") as collector:
        assert exported(monkeypatch, collector, variables) == ["work"]


@pytest.mark.parametrize(
    "variables", [{f"{OTLP}HEADERS": "authorization=sword%0Afish"}, {f"{OTLP}ENDPOINT": "swordfish"}]
)
def test_a_value_that_fails_only_at_export_is_logged_and_not_quoted(monkeypatch, caplog, variables):
    with Collector("http/protobuf") as collector:
        assert exported(monkeypatch, collector, variables | {f"{OTLP}TIMEOUT": "1"}) == []
    assert "ERROR" in caplog.text and "sword" not in caplog.text


def test_a_limit_that_the_sdk_reads_at_its_import_gives_no_traceback(monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "many")
    errors = daybreak("serve", tmp_path, "--port", 0, "--grpc-port", 0).stderr
    assert "Ignoring OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT" in errors and "Traceback" not in errors


def test_an_unreadable_certificate_stops_the_start_before_the_model_is_read(monkeypatch, tmp_path):
    monkeypatch.setenv(f"{OTLP}CERTIFICATE", str(tmp_path / "missing.pem"))
    done = daybreak("serve", tmp_path)
    assert done.returncode == 1 and f"{OTLP}CERTIFICATE" in done.stderr and "Traceback" not in done.stderr
