"""Runs real services, gRPC and Redis in the test's process, around toy models with known outputs."""

import asyncio
import io
import itertools
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import numpy as np
from PIL import Image as PilImage

import decode_svc.service
import kvstore.service
import prefill_svc.service
import vision_svc.service
from daybreak.v1.admin_pb2 import DrainRequest, StatusRequest
from daybreak.v1.admin_pb2_grpc import AdminStub
from daybreak.v1.inference_pb2 import Image
from daybreak.v1.sequence_pb2 import Sampling, Sequence
from daybreak.v1.vision_pb2 import EncodeRequest
from daybreak.v1.vision_pb2_grpc import VisionStub
from daybreak_core.architectures.description import Architecture, Model
from daybreak_core.architectures.state import StateLayout
from daybreak_core.mesh.node import join
from daybreak_core.settings import Settings
from gateway.routing.worker_stream import WorkerStream
from kvstore.frame import FrameKind
from kvstore.keys import KeyChain
from testkit.mesh.calls import SequenceReader
from testkit.toy_runner import VOCAB, ToyRunner

PLACEHOLDER = VOCAB
ARCHITECTURE = Architecture(
    vocab_size=VOCAB + 1,
    hidden_size=2,
    max_positions=1 << 21,
    state=StateLayout(()),
    image_token_id=PLACEHOLDER,
)
MODEL = Model("toy", Path(), "toy", {}, ARCHITECTURE, 1 << 21)
_names = itertools.count()


def text(length, seed=0):
    """Return a reproducible list of random tokens."""
    return np.random.default_rng(seed).integers(VOCAB, size=length).tolist()


def sequence(prompt, count=4, *, tenant="t", images=(), priority=0, **sampling):
    """Return a `Sequence` message with a fresh id, which asks for `count` tokens."""
    return Sequence(
        id=f"s{next(_names)}",
        tenant=tenant,
        token_ids=prompt,
        prompt_length=len(prompt),
        images=images,
        priority=priority,
        sampling=Sampling(max_tokens=count, **sampling),
    )


async def eventually(condition):
    """Wait up to 10 seconds for the coroutine function `condition` to return true."""
    async with asyncio.timeout(10):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Gate:
    """Blocks a model's thread, as a long computation would.

    It lets `at` calls pass, and blocks later ones until `open`.
    """

    def __init__(self, at=0):
        self.calls, self._at = 0, at
        self._reached, self._open = threading.Event(), threading.Event()

    def __call__(self, *_):
        self.calls += 1
        if self.calls > self._at:
            self._reached.set()
            assert self._open.wait(20)

    async def reached(self):
        assert await asyncio.to_thread(self._reached.wait, 10)

    def open(self):
        self._open.set()


class ToyVisionModel:
    """Acts as both image layout and vision encoder.

    Each pixel row is a tile, and each pixel's red value is a token's embedding.
    """

    fingerprint, device, backend, fallbacks, peak_device_bytes = b"toy", "cpu", "toy", (), None

    def __init__(self):
        self.tiles, self.passes = 0, []
        self.before_tile = lambda: None

    def digest(self, image, detail):
        return sha256(image.tobytes()).digest()

    def pixels(self, image, detail):
        return np.asarray(image, np.float32)[:, None, :, :2]

    def encode(self, tiles):
        self.passes.append([int(tile[0, 0, 0]) for tile in tiles])
        for _ in tiles:
            self.before_tile()
            self.tiles += 1
            yield None
        yield [tile[0] for tile in tiles]


def encode_request(red, tenant="t"):
    """Return a request to encode an image of one colour, which has 4 tiles of 10 tokens each."""
    image, file = PilImage.new("RGB", (10, 4), (red, 0, 0)), io.BytesIO()
    image.save(file, "PNG")
    return EncodeRequest(
        tenant=tenant, digest=ToyVisionModel().digest(image, ""), image=Image(data=file.getvalue())
    )


@dataclass
class Service:
    """Lets a test call and inspect one service that runs in this process."""

    id: str
    address: str
    fingerprint: bytes
    channel: object
    task: asyncio.Task
    runner: object = None
    stream: WorkerStream | None = None  # All the test's sequences share it, as a gateway's do.

    async def drain(self):
        await AdminStub(self.channel).Drain(DrainRequest(id=self.id))

    @property
    def has_failed(self):
        return not self.task.cancelled() and self.task.exception()

    async def status(self):
        return await AdminStub(self.channel).Status(StatusRequest())

    async def shows(self, **counters):
        """Wait until the service's status has these values."""

        async def check():
            status = await self.status()
            return all(getattr(status, name) == value for name, value in counters.items())

        await eventually(check)

    async def idle(self):
        await self.shows(running=0, waiting=0, kv_blocks_held=0)

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])
        assert self.task.cancelled(), self.task.exception()

    def prefill(self, message, **options):
        return SequenceReader(self._open_stream("prefill"), message, **options)

    def decode(self, message, source=None, **options):
        return SequenceReader(
            self._open_stream("decode"), message, source=source and source.address, **options
        )

    def _open_stream(self, role):
        if not (self.stream and self.stream.is_open):
            self.stream = WorkerStream(self.channel, role)
        return self.stream

    def encode(self, request):
        return VisionStub(self.channel).Encode(request)


@dataclass
class Reply:
    """Accumulates the updates of one sequence on one worker."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str = ""
    cached_tokens: int | None = None


async def read(call):
    """Read a sequence to its end, checking its offsets, and return the whole reply."""
    reply = Reply()
    async for response in call:
        update = response.update
        assert update.offset == len(reply.tokens)
        reply.tokens += update.token_ids
        reply.logprobs += [entry.logprob for entry in update.logprobs]
        if update.prompt_logprobs:
            assert update.prompt_logprobs_offset == len(reply.prompt_logprobs) + 1
        reply.prompt_logprobs += [entry.logprob for entry in update.prompt_logprobs]
        reply.finish_reason = update.finish_reason
        if update.HasField("cached_tokens"):
            reply.cached_tokens = update.cached_tokens
    return reply


async def split(prefill, decode, message):
    """Run a request on a prefill and a decode worker, as the gateway would, and return decode's reply."""
    first, whole = await asyncio.gather(read(prefill.prefill(message)), read(decode.decode(message, prefill)))
    assert first.tokens == whole.tokens[:1]
    return whole


async def hold_prefill(prefill, message):
    """Run a request on a prefill worker up to its first token, and return the call, which holds the KV."""
    held = prefill.prefill(message)
    while not (await held.read()).update.token_ids:
        pass
    return held


async def split_after_prefill(prefill, decode, message):
    """Start decode once prefill has its token, so that the transfer's first report is its last."""
    await hold_prefill(prefill, message)
    return await read(decode.decode(message, prefill))


class Mesh:
    """Starts services in this process, on one Redis."""

    def __init__(self, node, redis_url):
        self.node, self._redis_url = node, redis_url
        self.services = []

    async def start(self, role, *, seqs=8, budget=64, flags=(), **runner):
        """Start a prefill, decode or vision service on a toy model.

        `runner` has the options of `ToyRunner`.
        """
        settings = Settings(
            redis=self._redis_url, max_num_seqs=seqs, max_num_batched_tokens=budget, **dict(flags)
        )
        model = ToyVisionModel() if role == "vision" else ToyRunner(**runner)
        loaded = (MODEL, model, model) if role == "vision" else (MODEL, model)
        service = await self.launch(role, settings, lambda _: loaded)
        service.runner = model
        return service

    async def store(self, **flags):
        """Start a store node."""
        return await self.launch("kvstore", Settings(redis=self._redis_url, role="kvstore", **flags))

    async def launch(self, role, settings, *load):
        """Start a service with these settings and an optional model loader, and wait until it is ready."""
        package = {"prefill": prefill_svc, "decode": decode_svc, "vision": vision_svc, "kvstore": kvstore}[
            role
        ]
        known = {member.id for member in self.node.members.all()}
        task = asyncio.create_task(package.service.serve(settings, *load))
        async with asyncio.timeout(30):
            while not (new := [member for member in self.node.members.ready(role) if member.id not in known]):
                await self.node.members.changed()
        [member] = new
        channel = self.node.channels.get(member.address)
        self.services.append(
            Service(member.id, member.address, bytes.fromhex(member.fingerprint), channel, task)
        )
        return self.services[-1]

    async def pair(self, **options):
        """Start a prefill worker and a decode worker with the same options."""
        return await self.start("prefill", **options), await self.start("decode", **options)

    async def published(self, service, tokens, kind=FrameKind.BLOCK):
        """Wait until the index says that the service has the last full block of `tokens`."""
        chain = KeyChain(service.fingerprint, "t")
        chain.extend(np.array(tokens, np.int32))
        name = f"{self.node.key_prefix}blocks:{service.id}"
        await eventually(lambda: self.node.redis.sismember(name, kind.of(chain.keys[-1])))


@asynccontextmanager
async def open_mesh(redis_url):
    """Yield an empty mesh. On exit, check that no service still holds anything, and stop them all."""
    async with join(Settings(redis=redis_url), "gateway") as node:
        mesh = Mesh(node, redis_url)
        yield mesh
        alive = [service for service in mesh.services if not service.task.done() or service.has_failed]
        try:
            for service in alive:
                await service.idle()
        finally:
            await asyncio.gather(*(service.stop() for service in alive))
