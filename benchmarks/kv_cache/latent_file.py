"""Measures how much of a file-backed KV pool (--latent-pool-dir) one decode step reads.

    python -m benchmarks.kv_cache.latent_file FOLDER [--tokens 65536] [--kv-cache-dtype int8] [--top-k 64]

The model is a four-layer random Kimi K3.1 with the real latent width of 512 + 64. Its one sparse-attention
layer selects --top-k tokens. The same request is served from memory and from a file in FOLDER, which must be
on a disk, and the tokens and log-probabilities must be identical.

Times are medians over 32 decode steps. Before each of 32 more steps the file is dropped from the page cache,
and afterwards mincore counts the bytes that the step read back.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from daybreak_core.architectures.registry import open_model
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_engine.engine import EngineCore
from daybreak_engine.runner.model_runner import load_runner
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.checkpoints import write_checkpoint
from testkit.engine import random_tokens
from testkit.page_cache import MappedFile

STEPS = 32  # The number of warm steps, and of cold ones.


def serve(settings: Settings, length: int) -> list[object]:
    """Serve one request, print its timings, and return its tokens' log-probabilities."""
    runner = load_runner(settings, open_model(settings))
    engine = EngineCore(runner, max_model_len=length + 96, max_num_seqs=1, max_num_batched_tokens=512)
    sampling = SamplingParams(2 * STEPS + 2, temperature=1.0, logprobs=0)
    engine.add(engine.prepare(EngineCoreRequest(random_tokens(length), sampling)))
    reply: list[object] = []

    def step() -> float:
        start = time.perf_counter()
        for update in engine.step().by_request():
            reply.extend(update.logprobs)
        return time.perf_counter() - start

    prefill = 0.0
    while len(reply) < 2:  # Graph capture makes the first decode step slow, so it counts as prefill.
        prefill += step()
    warm = statistics.median(step() for _ in range(STEPS))
    place = "file" if settings.latent_pool_dir else "memory"
    print(f"{place:7} prefill {prefill:.1f} s, decode {warm * 1e3:.2f} ms")
    if not settings.latent_pool_dir:
        for _ in range(STEPS):
            step()
        return reply

    file, seconds, touched = MappedFile(settings.latent_pool_dir), [], []
    for _ in range(STEPS):
        file.evict()
        assert not file.resident_bytes(), "The folder keeps its files in memory."
        seconds.append(step())
        touched.append(file.resident_bytes())
    context = file.size * length / (runner.num_pages * runner.page_tokens)
    cold, max_read = statistics.median(seconds), max(touched)
    print(
        f"cold    decode {cold * 1e3:.2f} ms, reading at most {max_read / 1e3:.0f} kB: "
        f"{max_read / context:.2%} of the context's {context / 1e6:.1f} MB, "
        f"in a file of {file.size / 1e6:.0f} MB"
    )
    return reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--kv-cache-dtype", choices=["auto", "int8"], default="auto")
    parser.add_argument("--top-k", type=int, default=64)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        common = {
            "model": str(write_checkpoint("kimi_k31", f"{root}/model", long=True, real_heads=True)),
            "hf_overrides": {"text_config": {"dsa_config": {"index_topk": args.top_k}}},
            "cache_dir": Path(root, "cache"),
            "max_model_len": args.tokens + 96,
            "max_num_seqs": 1,
            "kv_cache_dtype": args.kv_cache_dtype,
        }
        in_memory, mapped = (
            serve(Settings(**common, latent_pool_dir=folder), args.tokens)
            for folder in (None, args.folder.resolve())
        )
    assert mapped == in_memory
    print(f"All {len(mapped)} tokens and their log-probabilities are the same.")


if __name__ == "__main__":
    main()
