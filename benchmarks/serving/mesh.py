"""Measures the overhead of disaggregated serving: speed, start-up time, memory and idle CPU.

    python -m benchmarks.serving.mesh [MODEL] [--quantization w8a8] [--rounds 5]

One client's requests go in turns through the mesh and to the same engine in this process. Speed is the median
ratio for prefill (512 tokens in), for decode (32 in, 128 out) and for both (512 in, 64 out). Start-up is
timed with a warm weight cache. Memory is the proportional set size of all the mesh's processes after one
request, and idle CPU is measured over 20 s.
"""

import argparse
import gc
import random
import statistics
import time

import psutil

from benchmarks.servers import Timing, processes, timed
from daybreak_core.architectures.registry import open_model
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_engine.engine import EngineCore
from daybreak_engine.runner.model_runner import load_runner
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.mesh.processes import GRANITE, Mesh

IDLE_SECONDS = 20
# For each workload: its prompt tokens, its new tokens, and the part of its timing that is compared.
WORK = {
    "prefill": (512, 1, lambda timing: timing.total),
    "decode": (32, 128, lambda timing: timing.total - timing.first_token),
    "both": (512, 64, lambda timing: timing.total),
}


def timed_directly(engine: EngineCore, prompt: list[int], count: int) -> Timing:
    start, times = time.perf_counter(), []
    engine.add(engine.prepare(EngineCoreRequest(prompt, SamplingParams(count))))
    while engine.has_work:
        times += [time.perf_counter() - start for update in engine.step().by_request() if update.token_ids]
    return Timing(times[0], times[-1], count, "")


def report_footprint(mesh: Mesh, block_bytes: int) -> None:
    """Print the mesh's memory and its idle CPU use.

    Call this before this process maps the weights, or part of their size would be attributed to it.
    """
    timed(mesh.http, prompt=random.choices(range(1000), k=512), max_tokens=32, ignore_eos=True)
    members = processes(mesh)
    total = sum(process.memory_full_info().pss for process in members)
    packs = {
        area.path: area.size
        for process in members
        for area in process.memory_maps()
        if area.path.endswith(".pack")
    }
    # The prefill worker holds the prompt's 16 blocks, and the decode worker those and one for the reply.
    weights, kv = sum(packs.values()), (16 + 17) * block_bytes
    parts = {"weights": weights, "KV": kv, "the rest": total - weights - kv}
    print("memory  ", " + ".join(f"{name} {size / 1e6:.0f} MB" for name, size in parts.items()))

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in members)

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    print(f"idle     {(cpu_seconds() - before) / IDLE_SECONDS:.1%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--quantization", default="w8a8")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    settings = Settings(model=args.model, quantization=args.quantization)
    model = open_model(settings)
    block_bytes = load_runner(settings, model).block_bytes  # Also warms the weight cache.
    gc.collect()
    assert not any(area.path.endswith(".pack") for area in psutil.Process().memory_maps())

    start = time.perf_counter()
    with Mesh(args.model, "--quantization", args.quantization, echo=False) as mesh:
        print(f"ready    {time.perf_counter() - start:.1f} s")
        report_footprint(mesh, block_bytes)
        engine = EngineCore(
            load_runner(settings, model), max_model_len=4096, max_num_seqs=1, max_num_batched_tokens=512
        )
        timed_directly(engine, [1] * 512, 4)
        for name, (length, count, seconds) in WORK.items():
            ratios = []
            for prompt in (random.choices(range(1000), k=length) for _ in range(args.rounds)):
                split = timed(mesh.http, prompt=prompt, max_tokens=count, ignore_eos=True)
                ratios.append(seconds(timed_directly(engine, prompt, count)) / seconds(split))
            print(f"{name:8} {statistics.median(ratios):.1%} of the direct speed", flush=True)


if __name__ == "__main__":
    main()
