"""Measures the time to first token of one long prompt, cold and from each tier of the KV cache.

    python -m benchmarks.kv_cache.tiers [MODEL] [--tokens 8000]

Two workers take turns, and each tier is timed once: another worker's pages, the worker's own pages, a store
node's memory after the workers were replaced, and disk after everything was restarted. Counters confirm where
the blocks came from, and all tokens and log-probabilities must be identical.

Each worker answers a short prompt first, so no figure includes paging in the weights. Before the restart, the
store's files are synced and dropped from the kernel's page cache, though the host of a virtual disk may still
cache them.
"""

import argparse
import os
import random
import signal
import tempfile
from pathlib import Path

from benchmarks.servers import Timing, timed
from testkit.mesh.processes import GRANITE, Mesh, eventually

WORKERS = 2


def warm_up(mesh: Mesh) -> None:
    for _ in range(WORKERS):
        timed(mesh.http, prompt=random.sample(range(10, 250), 30), max_tokens=2)


def ask(mesh: Mesh, prompt: list[int], counter: str) -> Timing:
    """Time one request, and check by the status counter `counter` that its blocks had the right source."""
    before = mesh.total(counter)
    timing = timed(
        mesh.http, prompt=prompt, max_tokens=16, ignore_eos=True, return_token_ids=True, logprobs=0
    )
    assert mesh.total(counter) - before >= (
        len(prompt) if counter == "prefilled_tokens" else (len(prompt) - 1) // 32
    ), counter
    eventually(lambda: not mesh.total("kv_saves_pending") and not mesh.total("running"))
    return timing


def replace_workers(mesh: Mesh) -> None:
    old = {service["pid"] for service in mesh.services("decode")}
    for pid in old:
        os.kill(pid, signal.SIGKILL)

    def are_new() -> bool:
        workers = mesh.services("decode")
        return len(workers) == WORKERS and all(w["state"] == "ready" and w["pid"] not in old for w in workers)

    eventually(are_new, 120)


def uncache(folder: Path) -> None:
    """Drop the store's files from the kernel's page cache."""
    for path in folder.glob("*/??/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(model: str | Path, tokens: int, folder: Path, *flags: object) -> dict[str, Timing]:
    prompt = random.Random(0).choices(range(10, 250), k=tokens)
    flags = (model, *flags, "--prefill", 0, "--decode", WORKERS, "--round-robin", "--kv-dir", folder)
    timings = {}
    with Mesh(*flags, echo=False) as mesh:
        warm_up(mesh)
        timings["Cold"] = ask(mesh, prompt, "prefilled_tokens")
        timings["Another worker's pages"] = ask(mesh, prompt, "kv_hits_peers")
        timings["Its own pages"] = ask(mesh, prompt, "kv_hits_pages")
        replace_workers(mesh)
        warm_up(mesh)
        timings["A store node's memory"] = ask(mesh, prompt, "kv_hits_memory")
    uncache(folder)
    with Mesh(*flags, echo=False) as mesh:
        warm_up(mesh)
        timings["Disk, after a restart of everything"] = ask(mesh, prompt, "kv_hits_disk")
    replies = {(tuple(timing.token_ids), tuple(timing.logprobs)) for timing in timings.values()}
    assert len(replies) == 1, "The tokens or their log-probabilities differ."
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=8000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:  # The default temporary folder may be in memory.
        timings = measure(arguments.model, arguments.tokens, Path(folder).resolve())
    cold = timings["Cold"]
    print("| Source | First token (s) | Times sooner |\n|---|---|---|")
    for source, timing in timings.items():
        print(f"| {source} | {timing.first_token:.2f} | {cold.first_token / timing.first_token:.0f} |")


if __name__ == "__main__":
    main()
