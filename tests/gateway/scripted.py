"""Runs a real gateway and Redis in front of fake gRPC workers that follow a script."""

import asyncio
import contextlib
import functools
import threading
import time
from dataclasses import dataclass, field, replace

import grpc
import httpx
import openai
import uvloop

import daybreak
from daybreak.errors import ERROR_CODE_KEY
from daybreak.v1 import decode_pb2_grpc, prefill_pb2_grpc, vision_pb2_grpc
from daybreak.v1.inference_pb2 import ResumeRequest, TokenLogprobs
from daybreak.v1.inference_pb2_grpc import InferenceStub
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak.v1.shared_inputs_pb2 import HoldRequest
from daybreak.v1.vision_pb2 import EncodeResponse
from daybreak_core.architectures.registry import open_model
from daybreak_core.hub.bundle import read_bundle
from daybreak_core.mesh.addresses import spare_port
from daybreak_core.mesh.node import join
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.settings import Settings
from daybreak_engine.worker.bundles import serve_bundle
from daybreak_engine.worker.gateway_stream import CallError, GatewayStreams
from gateway.service import serve
from testkit.checkpoints import TOKEN_ID
from testkit.metrics import metric

NAME = "tiny"
EOS = TOKEN_ID["<|eos|>"]
CACHED_TOKENS = 1
SHARED_INPUTS = "daybreak.v1.SharedInputs"


def until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)


def resume(mesh, request_id, metadata=(), **position):
    with grpc.insecure_channel(mesh.address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = ResumeRequest(request_id=request_id, **position)
        return list(InferenceStub(channel).Resume(request, metadata=metadata))


def logprobs_of(token_id, top):
    others = range(ord("A"), ord("A") + top)
    return TokenLogprobs(
        token_id=token_id, logprob=-token_id / 8, top_token_ids=others, top_logprobs=[-i / 8 for i in others]
    )


@dataclass
class Script:
    """Tells the fake workers what to do. Every reply repeats `tokens`, and choice k starts at token k."""

    tokens: list[int] = field(default_factory=lambda: [*b"Hello there", EOS])
    # By role: how many tokens a worker gives before it hangs.
    hangs: dict[str, int] = field(default_factory=dict)
    # By role, one for each call: how many tokens it gives before it fails, and with which status.
    faults: dict[str, list] = field(default_factory=dict)
    details: str = "as scripted"
    trailers: tuple = ()
    # The `computed_tokens` that prefill reports before anything else.
    progress: list[int] = field(default_factory=list)
    kv_is_full: bool = False
    token_seconds: float = 0
    calls: list = field(default_factory=list)
    # The seconds that each call was given.
    deadlines: list = field(default_factory=list)

    def requests(self, role):
        return [request for worker, request in self.calls if worker.role == role]

    @property
    def last_sequence(self):
        return self.calls[-1][1].sequence


class Worker:
    def __init__(self, mesh, role):
        self.mesh, self.role = mesh, role
        self.open_calls = 0
        self.held = {}
        self.streams = GatewayStreams(self.report_load)
        self.stream_tasks = []  # One for each Decode stream so far. Cancelling one breaks its stream.
        self.node = self.task = None

    async def run(self, settings, **facts):
        async with join(settings, self.role) as node:
            if self.role == "decode":
                serve_bundle(node, read_bundle(settings, open_model(settings)))
            prefill_pb2_grpc.add_PrefillServicer_to_server(self, node.server)
            decode_pb2_grpc.add_DecodeServicer_to_server(self, node.server)
            vision_pb2_grpc.add_VisionServicer_to_server(self, node.server)
            hold = {"Hold": grpc.unary_stream_rpc_method_handler(self.Hold)}
            node.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SHARED_INPUTS, hold)])
            await node.start(**facts)
            self.node = node
            await node.run()
            self.streams.close_when_idle()

    def report_load(self, message):
        message.kv_is_full = self.mesh.script.kv_is_full

    @contextlib.contextmanager
    def serving(self, request, seconds_left):
        """Record a call, and yield a function to await before each token, to hang or fail as scripted."""
        script = self.mesh.script
        script.calls.append((self, request))
        if self.held and (sequence := getattr(request, "sequence", None)):
            if sequence.shared_prompt:
                sequence.token_ids[:0] = self.held[sequence.shared_prompt].prompt.token_ids
            if sequence.shared_constraints:
                sequence.sampling.MergeFrom(self.held[sequence.shared_constraints].constraints)
        script.deadlines.append(seconds_left)
        fail_at, code = script.faults[self.role].pop(0) if script.faults.get(self.role) else (None, None)
        hang_at = script.hangs.get(self.role)

        async def obey(given):
            if given == fail_at:
                await asyncio.sleep(0.05)  # The other worker's output arrives first.
                raise CallError(code, script.details, dict(script.trailers).get(ERROR_CODE_KEY, ""))
            await asyncio.sleep(script.token_seconds)
            if given == hang_at:
                await asyncio.Event().wait()

        self.open_calls += 1
        try:
            yield obey
        finally:
            self.open_calls -= 1

    def updates(self, sequence):
        sampling, tokens = sequence.sampling, self.mesh.script.tokens
        if sampling.HasField("prompt_logprobs"):
            for position in range(1, sequence.prompt_length):
                scores = [logprobs_of(sequence.token_ids[position], sampling.prompt_logprobs)]
                yield SequenceUpdate(prompt_logprobs=scores, prompt_logprobs_offset=position)
        if sampling.max_tokens == 0:
            yield SequenceUpdate(finish_reason="length")
        for offset in range(len(sequence.token_ids) - sequence.prompt_length, sampling.max_tokens):
            token_id = tokens[(offset + sampling.choice) % len(tokens)]
            update = SequenceUpdate(offset=offset, token_ids=[token_id], cached_tokens=CACHED_TOKENS)
            if sampling.HasField("logprobs"):
                update.logprobs.append(logprobs_of(token_id, sampling.logprobs))
            if token_id in sampling.stop_token_ids:
                update.finish_reason = "stop"
            elif offset + 1 == sampling.max_tokens:
                update.finish_reason = "length"
            yield update
            if update.finish_reason:
                return

    async def Prefill(self, messages, context):
        await self.streams.serve(context, self.prefill)

    async def Decode(self, messages, context):
        self.stream_tasks.append(task := asyncio.create_task(self.streams.serve(context, self.decode)))
        try:
            await task
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():
                raise
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the test broke the stream")

    async def prefill(self, call):
        with self.serving(call.start, call.start.timeout_seconds or None) as obey:
            for computed in self.mesh.script.progress:
                call.send(SequenceUpdate(num_computed_tokens=computed))
                await asyncio.sleep(0.1)
            await obey(0)
            for update in self.updates(call.start.sequence):
                call.send(update)
                if update.token_ids and not update.finish_reason:
                    await obey(1)
                    await asyncio.Event().wait()  # Wait for a KV transfer that never comes.

    async def decode(self, call):
        with self.serving(call.start, call.start.timeout_seconds or None) as obey:
            if pauses := len(self.mesh.script.progress):
                await asyncio.sleep(0.1 * pauses)
            has_token = False
            for given, update in enumerate(self.updates(call.start.sequence)):
                await obey(given)
                if has_token and len(update.token_ids) == 1 and not (update.logprobs or update.finish_reason):
                    call.send_token(update.token_ids[0])
                else:
                    call.send(update)
                has_token = bool(update.token_ids)

    async def Encode(self, request, context):
        with self.serving(request, context.time_remaining()) as obey:
            try:
                await obey(0)
            except CallError as error:
                await context.abort(error.status, str(error), self.mesh.script.trailers)
            await context.write(EncodeResponse())
            await asyncio.Event().wait()

    async def Hold(self, data, context):
        request = HoldRequest.FromString(data)
        self.held[request.id] = request
        self.open_calls += 1
        try:
            await context.write(b"")
            await asyncio.Event().wait()
        finally:
            self.open_calls -= 1

    FetchEmbeddings = Prefetch = None


class ScriptedMesh:
    """Runs a gateway and fake workers on another thread's event loop, so tests can use blocking clients."""

    def __init__(self, folder, redis_url, **settings):
        port, grpc_port = (spare_port("127.0.0.1", "--port") for _ in range(2))
        self.settings = Settings(
            model=str(folder), redis=redis_url, port=port, grpc_port=grpc_port,
            **{"deployment": f"test{port}", "served_model_name": NAME, "route": "split"} | settings,
        )  # fmt: skip
        self.script, self.workers, self.drain_signal = Script(), [], DrainSignal()
        self.url, self.address = f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
        key = self.settings.api_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=20)
        self.client = daybreak.Client(self.address, api_key=key, timeout=20)

    @property
    def openai(self):
        client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, http_client=client)

    def __enter__(self):
        self.gateway = self._start(serve(self.settings, self.drain_signal))
        until(self._answers)
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        for task in (self.gateway, *(worker.task for worker in self.workers)):
            self.cancel(task)

    def add(self, role, model=NAME, fingerprint=b"\x01", zone="", settings=None, **facts):
        worker = Worker(self, role)
        settings = replace(self.settings, zone=zone, served_model_name=model, **settings or {})
        worker.task = self._start(worker.run(settings, model=model, fingerprint=fingerprint, **facts))
        self.workers.append(worker)
        until(lambda: worker.node and self.states().get(worker.node.id) == "ready")
        return worker

    def cancel(self, task):
        task.get_loop().call_soon_threadsafe(task.cancel)
        until(task.done)
        assert task.cancelled() or task.result() is None  # Or it had drained.

    def states(self):
        return {
            service["id"]: service["state"] for service in self.http.get("/admin/status").json()["services"]
        }

    def metric(self, name, **labels):
        return metric(self.http.get("/metrics").text, name, **labels)

    def open_calls(self):
        return {worker.role: worker.open_calls for worker in self.workers if worker.open_calls}

    def _answers(self):
        if self.gateway.done():
            self.gateway.result()
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200

    def _start(self, work):
        async def start():
            return asyncio.create_task(work)

        return asyncio.run_coroutine_threadsafe(start(), _background_loop()).result()


@functools.cache
def _background_loop():
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
