"""Checks the traces and logs of real processes, as an OTLP collector and a log shipper receive them."""

import asyncio
import json
import os
from unittest import mock

import httpx
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from testkit.collector import PROTOCOLS, Collector, values
from testkit.mesh.cluster import KEY, Cluster, eventually
from tests.gateway.conftest import image_part, png, user

pytestmark = pytest.mark.operations

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET, COLLECTOR_KEY = "swordfish", "collector-key"
SMALL_MESH = {"gateway": 1, "decode": 1}


def environment(collector, **variables):
    others = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "50"} | variables
    return mock.patch.dict(os.environ, others | collector.variables | variables, clear=True)


async def chat(cluster, content=SECRET, traceparent="", **fields):
    url = f"http://127.0.0.1:{cluster.of('gateway')[0].settings.port}/v1/chat/completions"
    body = {"messages": user(content), "max_tokens": 4, "ignore_eos": True} | fields
    headers = {"authorization": f"Bearer {KEY}", "traceparent": traceparent, "x-session-id": SECRET}
    async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
        return await http.post(url, json=body, headers=headers)


async def until(check):
    async def ask():
        return check()

    return await eventually(ask)


async def stop(cluster):
    """Drain every service and return their exit statuses. A service that hangs is ended by its own alarm."""
    for service in cluster.services:
        service.process.terminate()
    return [await asyncio.to_thread(service.process.wait, 60) for service in cluster.services]


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_an_image_request_is_one_trace_with_its_failover(checkpoint, tmp_path, protocol):
    roles = {"gateway": 1, "vision": 1, "prefill": 1, "decode": 2}
    options = {"toy": protocol == "grpc", "route": "split", "log_format": "json", "cache_dir": tmp_path}
    variables = {
        "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{COLLECTOR_KEY}",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
    }
    content = [image_part(png()), {"type": "text", "text": f"{SECRET} " * 20}]
    with Collector(protocol) as collector, environment(collector, **variables):
        async with Cluster(checkpoint("idefics3"), tmp_path, roles, **options) as cluster:
            cluster.arm("decode")
            asking = asyncio.create_task(
                chat(cluster, content, f"00-{TRACE}-{CALLER}-01", max_tokens=60, user=SECRET, stop=[SECRET])
            )
            tripped = await until(lambda: next(tmp_path.glob("tripped-*"), None))
            await until(lambda: any(span.name == "transfer" for span in collector.spans()))
            (victim,) = (each for each in cluster.services if tripped.name == f"tripped-{each.process.pid}")
            victim.end()
            cluster.services.remove(victim)
            reply = (await asking).raise_for_status().json()
            rejected = await chat(cluster, model=SECRET)
            assert await stop(cluster) == [0] * 4

    spans = {span.id: span for span in collector.spans(TRACE)}
    (root,) = (span for span in spans.values() if span.parent not in spans)
    assert (root.parent, root.message.kind) == (CALLER, Span.SPAN_KIND_SERVER)
    assert root.name == f"chat {reply['model']}" and root.message.status.code != Status.STATUS_CODE_ERROR
    assert root.attributes["gen_ai.usage.output_tokens"] == reply["usage"]["completion_tokens"] == 60
    assert root.attributes["gen_ai.response.finish_reasons"] == ["length"]
    assert {
        (span.resource["service.name"], span.name, spans.get(span.parent, root).name)
        for span in spans.values()
    } >= {
        ("daybreak-gateway", "attempt", root.name),
        ("daybreak-vision", "encode", "call vision"),
        ("daybreak-prefill", "prefill", "call prefill"),
        ("daybreak-prefill", "fetch embeddings", "call prefill"),
        ("daybreak-decode", "transfer", "call decode"),
        ("daybreak-decode", "decode", "call decode"),
    }

    (event,) = root.message.events
    assert (event.name, values(event.attributes)["daybreak.reason"]) == ("failover", "worker_lost")
    calls = [span for span in spans.values() if span.name == "call decode"]
    lost, replacement = sorted(calls, key=lambda span: span.message.start_time_unix_nano)
    assert (lost.message.status.code, lost.attributes["error.type"]) == (
        Status.STATUS_CODE_ERROR,
        "worker_lost",
    )
    assert 0 < spans[replacement.parent].attributes["daybreak.offset"] < 60
    (decode,) = (span for span in spans.values() if span.name == "decode")
    assert (decode.parent, decode.resource["service.instance.id"]) == (
        replacement.id,
        replacement.attributes["daybreak.worker"],
    )
    assert lost.attributes["daybreak.worker"] != replacement.attributes["daybreak.worker"]

    # The only other root span is the rejected request's, so no worker began a trace of its own.
    (other,) = (span for span in collector.spans() if not span.parent)
    assert (rejected.status_code, other.attributes["error.type"]) == (404, "model_not_found")
    assert {span.trace for span in collector.spans()} == {TRACE, other.trace}
    assert {span.resource["deployment.environment.name"] for span in collector.spans()} == {"test"}
    assert {headers["authorization"] for headers in collector.headers} == {f"Bearer {COLLECTOR_KEY}"}

    records = list(map(json.loads, cluster.log.splitlines()))
    own = [record for record in records if record.get("trace_id") == TRACE]
    assert {record["span_id"] for record in own} <= set(spans)
    (summary,) = (record for record in own if "attributes" in record)
    assert summary["attributes"] == root.attributes
    assert any(record["message"].startswith("Trying request") for record in own)
    for private in (SECRET, KEY, COLLECTOR_KEY):
        assert private not in cluster.log + str(collector.exports)


async def test_the_gateway_samples_for_all_and_a_drain_sends_what_is_left(checkpoint, tmp_path):
    variables = {
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0",
        "OTEL_SERVICE_NAME": "mine",
        "OTEL_BSP_SCHEDULE_DELAY": "3600000",
    }
    with Collector("http/protobuf") as collector, environment(collector, **variables):
        async with Cluster(checkpoint("llama"), tmp_path, SMALL_MESH, toy=True) as cluster:
            for traceparent in ("", f"00-{TRACE[::-1]}-{CALLER}-00", f"00-{TRACE}-{CALLER}-01"):
                (await chat(cluster, traceparent=traceparent)).raise_for_status()
            assert not collector.exports
            assert await stop(cluster) == [0, 0]
    sent = {(s.trace, s.resource["service.name"], s.resource["daybreak.role"]) for s in collector.spans()}
    assert sent == {(TRACE, "mine", role) for role in SMALL_MESH}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("fault", ["stuck", "dead"])
async def test_a_faulty_collector_holds_up_no_request_and_no_drain(checkpoint, tmp_path, protocol, fault):
    """The export timeout is an hour here, so anything that waited for an export would hang."""
    variables = {
        "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        "OTEL_BSP_MAX_QUEUE_SIZE": "8",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
    }
    with Collector(protocol, is_stuck=True) as collector, environment(collector, **variables):
        if fault == "dead":
            collector.close()
        async with Cluster(checkpoint("llama"), tmp_path, SMALL_MESH, toy=True) as cluster:
            for _ in range(12):
                assert (await chat(cluster)).json()["usage"]["completion_tokens"] == 4
            await until(lambda: fault == "dead" or len(collector.exports) == len(SMALL_MESH))
            assert await stop(cluster) == [0, 0]
    assert 0 < cluster.log.count("Queue full") < 12 and "Traceback" not in cluster.log
