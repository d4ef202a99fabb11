"""Measures the bandwidth of KV transfer between two processes, against bare gRPC streaming.

    python -m benchmarks.kv_cache.transfer [--block-bytes 1572864] [--blocks 250] [--rounds 5]

A real worker with a toy model answers a prompt whose blocks are in another worker's pages, or in a store
node's memory. The time is that of the whole request: the look-up, the copy out of the pages, checksums at
both ends, and the copy into the pages. In each round, the baseline streams one ready-made message of a
block's size as many times, without protobuf, and discards it. Figures are medians over the rounds, after one
warm-up round. Use the result as `transfer_gb_per_second` in a hardware profile for `daybreak plan`.
"""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

import decode_svc.service
from daybreak_cli.launcher.private_redis import PrivateRedis
from daybreak_core.host.memory import tune_malloc
from daybreak_core.mesh.node import join
from daybreak_core.mesh.rpc import CHANNEL_OPTIONS, SERVER_OPTIONS
from daybreak_core.settings import Settings
from gateway.routing.worker_stream import WorkerStream
from testkit.mesh.calls import SequenceReader
from testkit.mesh.in_process import MODEL, Mesh, read, sequence, text
from testkit.mesh.processes import Server
from testkit.toy_runner import ToyRunner

PROMPTS = 2  # The receiver has room for one prompt, so each evicts the other.


def runner_options(arguments: argparse.Namespace, prompts: int) -> dict[str, int]:
    return {"width": arguments.block_bytes // 256, "pool_tokens": 32 * (arguments.blocks + 1) * prompts}


async def hold(arguments: argparse.Namespace) -> None:
    """Run the sending process: a worker that holds the blocks, and the bare gRPC server."""
    message = bytes(range(256)) * (arguments.block_bytes // 256)

    async def stream(_: bytes, context: Any) -> None:
        for _ in range(arguments.blocks):
            await context.write(message)

    server = grpc.aio.server(options=SERVER_OPTIONS)
    handlers = {"Stream": grpc.unary_stream_rpc_method_handler(stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    runner = ToyRunner(**runner_options(arguments, PROMPTS))
    await decode_svc.service.serve(Settings(redis=arguments.hold), lambda _: (MODEL, runner))


async def measure(
    arguments: argparse.Namespace, url: str, bare_port: int
) -> AsyncIterator[tuple[str, float, float]]:
    """Yield each source's name, its bytes per second, and that rate as a share of bare gRPC's."""
    prompts = [text(32 * arguments.blocks + 1, seed) for seed in range(PROMPTS)]
    async with (
        join(Settings(redis=url), "gateway") as node,
        grpc.aio.insecure_channel(f"127.0.0.1:{bare_port}", CHANNEL_OPTIONS) as bare,
    ):
        while not (node.members.ready("decode") and node.members.ready("kvstore")):
            await node.members.changed()
        [holder], [store] = node.members.ready("decode"), node.members.ready("kvstore")
        stream = WorkerStream(node.channels.get(holder.address), "decode")
        for prompt in prompts:
            await read(SequenceReader(stream, sequence(prompt, 1)))
        receiver = await Mesh(node, url).start(
            "decode", flags={"zone": "apart"}, **runner_options(arguments, 1)
        )
        while any(service.get("kv_saves_pending") for service in await node.mesh_status()):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        turn = 0
        for source, other in (("A worker's pages", store), ("A store node's memory", holder)):
            seconds = []
            for _ in range(arguments.rounds + 1):
                message = sequence(prompts[(turn := turn + 1) % PROMPTS], 1)
                message.avoid.append(other.address)
                start = time.perf_counter()
                async for _ in bare.unary_stream("/Bare/Stream")(b""):
                    pass
                middle = time.perf_counter()
                assert (await read(receiver.decode(message))).cached_tokens == 32 * arguments.blocks
                seconds.append((middle - start, time.perf_counter() - middle))
            size = arguments.blocks * arguments.block_bytes
            rate = size / statistics.median(ours for _, ours in seconds[1:])
            yield source, rate, statistics.median(theirs / ours for theirs, ours in seconds[1:])
        assert (await receiver.status()).kv_bytes_received >= turn * size
        await receiver.stop()


async def report(arguments: argparse.Namespace, url: str, bare_port: int) -> None:
    print("| From | GB/s | Share of bare gRPC |\n|---|---|---|")
    async for source, rate, share in measure(arguments, url, bare_port):
        print(f"| {source} | {rate / 1e9:.2f} | {share:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--block-bytes", type=int, default=3 << 19, help="The default is the Granite MoE's.")
    parser.add_argument("--blocks", type=int, default=250)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hold", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    tune_malloc()
    if arguments.hold:
        asyncio.run(hold(arguments))
        return
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(PrivateRedis()).url
        memory = 2 * PROMPTS * arguments.blocks * (arguments.block_bytes + 4096)
        stack.enter_context(
            Server("--role", "kvstore", "--redis", url, "--kv-store-memory-bytes", memory, echo=False)
        )
        command = [sys.executable, "-m", "benchmarks.kv_cache.transfer", *sys.argv[1:], "--hold", url]
        holder = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(holder.kill)
        assert holder.stdout
        asyncio.run(report(arguments, url, int(holder.stdout.readline())))


if __name__ == "__main__":
    main()
