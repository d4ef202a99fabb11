"""Measures this machine's hardware profile by timing the CPU backend's real kernels.

The shapes are generic, so the profile is not fitted to any model. As a script, it prints the profile as JSON:

python -m daybreak_cli.tools.plan.microbenchmark THREADS
"""

import asyncio
import importlib
import platform
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import grpc
import psutil
import torch

from daybreak_cli.tools.plan.hardware import Arithmetic, Hardware
from daybreak_core.architectures.layers import SWIGLU
from daybreak_core.architectures.state import PagedState
from daybreak_core.host.memory import tune_malloc
from daybreak_core.host.resources import memory_limit
from daybreak_core.settings import Quantization, Settings
from daybreak_engine.backends import Backend, open_backend
from daybreak_engine.backends.reference import PackedMatrices
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingOptions, SamplingState, VocabShard
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe.inputs import Inputs
from quant.rtn import quantize
from quant.schemes import Precision, format_for

SIDE, ROWS, CONTEXT, HEADS, KV_HEADS, HEAD = 2048, 256, 1024, 16, 4, 128
ROUNDS, CALLS, VOCABULARY = 9, 100, 1 << 16
# A bandwidth test must read far more than the CPU caches hold, and their size grows with the core count.
MIN_UNCACHED_BYTES, UNCACHED_BYTES_PER_THREAD = 256 << 20, 16 << 20
MATMULS: dict[Arithmetic, tuple[Quantization, Precision]] = {
    "float": ("none", Precision.ANY),
    "w8a8": ("w8a8", Precision.ANY),
    "w8a16": ("w4a16", Precision.HIGH),
    "w4a16": ("w4a16", Precision.ANY),
    "w4a8": ("w4a8", Precision.ANY),
}


class Measurement(NamedTuple):
    """Holds a function to time, and the amount of work that one call of it does."""

    run: Callable[[], object]
    amount: float  # In operations, bytes or calls.
    step: object = None  # The captured function, kept because a graph does not keep its tensors alive.


def measure(threads: int | None) -> Hardware:
    """Benchmark this machine's CPU with `threads` threads (None for torch's default), and return its rates.

    The modules that a worker uses are imported first, so that this process's resident size approximates a
    worker's memory without a model. The result has that size as `runtime_gib`. The network and KV transfer
    rates, and the overheads of a collective and of a step, are not measured: they keep the defaults of
    `Hardware`.
    """
    tune_malloc()
    for module in (
        "daybreak_cli.launcher.service",
        "decode_svc.service",
        "daybreak_engine.runner.model_runner",
    ):
        importlib.import_module(module)
    threads = threads or torch.get_num_threads()
    ops = open_backend(Settings(device="cpu", threads=threads))
    measurements = _call_overhead(ops)
    runtime = psutil.Process().memory_info().rss
    uncached = max(MIN_UNCACHED_BYTES, min(threads * UNCACHED_BYTES_PER_THREAD, memory_limit() // 16))
    measurements |= {kind: _matmul(ops, *choice) for kind, choice in MATMULS.items()}
    measurements |= _attention(ops, uncached // 8) | {
        "weights": _weight_bandwidth(ops, uncached),
        "activations": _activation_bandwidth(ops),
        "sampling": _sampling(ops),
    }
    rates = _rates(measurements)
    return Hardware(
        version=1,
        name=f"this machine ({platform.machine()}, {threads} threads, {ops})",
        device="cpu",
        threads=threads,
        memory_gib=memory_limit() / 2**30,
        runtime_gib=runtime / 2**30,
        store_gib=memory_limit() / 2**31,
        tera_operations={kind: rates[kind] / 1e12 for kind in (*MATMULS, "attention")},
        memory_gb_per_second=rates["weights"] / 1e9,
        state_gb_per_second=rates["state"] / 1e9,
        activation_gb_per_second=rates["activations"] / 1e9,
        compute_efficiency=1.0,
        bandwidth_efficiency=1.0,
        recorded_call_microseconds=1e6 / rates["captured"],
        eager_call_microseconds=1e6 / rates["eager"],
        # A token is a message of its own only from the gateway to the client, which share the worker's cores.
        token_microseconds=1e6 * (1 / rates["sampling"] + asyncio.run(_message_seconds())),
        sources={
            "rates": f"Measured on {time.strftime('%Y-%m-%d')}, as the medians of {ROUNDS} rounds.",
            "network, transfer, collectives, step": "Assumed: the defaults.",
        },
    )


def _rates(measurements: dict[str, Measurement]) -> dict[str, float]:
    """Time each benchmark, and return its rate by name: its amount of work divided by its median time.

    One warm-up round is discarded. The benchmarks take turns, so that a brief disturbance spoils only one
    round of each.
    """
    seconds: dict[str, list[float]] = {name: [] for name in measurements}
    for _ in range(1 + ROUNDS):
        for name, measurement in measurements.items():
            start = time.perf_counter()
            measurement.run()
            seconds[name].append(time.perf_counter() - start)
    return {
        name: measurement.amount / statistics.median(seconds[name][1:])
        for name, measurement in measurements.items()
    }


def _inputs(ops: Backend, scheme: Quantization = "w8a8", span: range = range(1)) -> Inputs:
    return Inputs(ops, Numerics(scheme, None, torch.bfloat16), [span], len(span))


def _call_overhead(ops: Backend) -> dict[str, Measurement]:
    """Set up benchmarks of an operator call's fixed cost, when called eagerly and when replayed in a graph.

    The matmul is small enough that its arithmetic is negligible, but large enough to be split among threads.
    """
    weight, x = _inputs(ops).weight(1, 256, 64), torch.ones(1, 64)

    def step() -> None:
        for _ in range(CALLS):
            ops.linear(x, weight)

    return {"eager": Measurement(step, CALLS), "captured": Measurement(ops.capture_graph(step), CALLS, step)}


def _matmul(ops: Backend, scheme: Quantization, precision: Precision) -> Measurement:
    """Set up a benchmark of a compute-bound matmul, whose work is counted in arithmetic operations."""
    weight, x = _inputs(ops, scheme).weight(1, SIDE, SIDE, precision), torch.randn(ROWS, SIDE)
    return Measurement(lambda: ops.linear(x, weight), 2 * ROWS * SIDE**2)


def _weight_bandwidth(ops: Backend, size: int) -> Measurement:
    """Set up a memory bandwidth benchmark, which multiplies one token by about `size` bytes of weights."""
    format, x = format_for("w8a8", Precision.ANY, SIDE), torch.randn(1, SIDE)
    assert format
    packed = ops.pack(quantize(torch.randn(SIDE, SIDE), format), gated=False)
    count = size // SIDE**2
    # Numpy asks for huge pages, as the weight cache does.
    copies = {
        name: torch.from_numpy(tensor.numpy()[None].repeat(count, 0)) for name, tensor in packed.items()
    }
    weights = [
        ops.bind(
            PackedMatrices({name: stack[n : n + 1] for name, stack in copies.items()}, format, SIDE, SIDE)
        )
        for n in range(count)
    ]

    def step() -> None:
        for weight in weights:
            ops.linear(x, weight)

    return Measurement(ops.capture_graph(step), sum(stack.nbytes for stack in copies.values()), step)


def _attention(ops: Backend, size: int) -> dict[str, Measurement]:
    """Set up two attention benchmarks, and return them by name.

    "attention" measures the arithmetic rate on a prefill chunk. "state" measures how fast the KV cache is
    read, by decoding one token over `size` bytes of KV spread across many layers.
    """
    layer_bytes = CONTEXT * 2 * KV_HEADS * HEAD * torch.bfloat16.itemsize

    def attend(rows: int, layers: int) -> Callable[[], None]:
        states = [
            PagedState(f"{n}.{part}", KV_HEADS, HEAD, part == "k") for n in range(layers) for part in "kv"
        ]
        batch = _inputs(ops, span=range(CONTEXT - rows, CONTEXT)).batch(*states)
        queries = torch.randn(rows, HEADS * HEAD)

        def step() -> None:
            for n in range(layers):
                ops.paged_attention(queries, batch.state[f"{n}.k"], batch.state[f"{n}.v"], batch, HEAD**-0.5)

        return step

    return {
        "attention": Measurement(attend(ROWS, 1), 2 * ROWS * (CONTEXT - ROWS / 2) * 2 * HEADS * HEAD),
        "state": Measurement(attend(1, size // layer_bytes), size // layer_bytes * layer_bytes),
    }


def _activation_bandwidth(ops: Backend) -> Measurement:
    """Set up a benchmark of how fast element-wise operators and norms read and write activations."""
    x, y, scale = torch.randn(ROWS, SIDE), torch.randn(ROWS, SIDE), torch.ones(SIDE)

    def step() -> None:
        ops.glu(ops.rms_norm(ops.add(x, y), scale, 1e-5), y, SWIGLU)

    return Measurement(step, 8 * x.nbytes)  # The three operators read five arrays and write three.


def _sampling(ops: Backend) -> Measurement:
    """Set up a benchmark of greedy sampling, whose work is counted in sampled tokens."""
    logits, (zeros, out) = torch.randn(CALLS, VOCABULARY), torch.zeros(2, CALLS, dtype=torch.int32)
    batch = SamplingBatch(zeros, zeros, SamplingOptions.GREEDY)
    state, shard = SamplingState.allocate(1, VOCABULARY, ops.device), VocabShard(range(VOCABULARY))
    return Measurement(lambda: ops.sample(logits, batch, state, shard, out), CALLS)


async def _message_seconds() -> float:
    """Return the seconds that it takes to send and receive one small message of a local gRPC stream."""

    async def messages(_request: bytes, _context: object) -> AsyncIterator[bytes]:
        for _ in range(CALLS):
            yield b"token"

    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_stream_rpc_method_handler(messages)
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("Benchmark", {"Stream": handler})]
    )
    address, seconds = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", []
    await server.start()
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stream: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream("/Benchmark/Stream")
        for _ in range(ROUNDS):
            start = time.perf_counter()
            received = [message async for message in stream(b"")]
            seconds.append((time.perf_counter() - start) / len(received))
    await server.stop(None)
    return statistics.median(seconds)


if __name__ == "__main__":
    print(measure(int(sys.argv[1])).model_dump_json())
