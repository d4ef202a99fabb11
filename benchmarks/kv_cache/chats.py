"""Measures the prefix-cache hit rate and the time to first token in multi-turn chats.

    python -m benchmarks.kv_cache.chats [MODEL] [--chats 16] [--turns 5]

Two clients talk to four decode workers, each of which has pages for a quarter of the chats. A chat opens with
384 random tokens, and each turn adds 48 and gets 16 back. A turn sends the whole history as token ids. In
each round, every chat takes one turn, in a shuffled order.

The setups are round-robin routing, routing by cost, and routing by cost with a store node whose memory holds
all the chats. Workers fetch blocks from each other in all three, and the replies must be identical. The hit
rate is the share of reusable blocks, which are those that an earlier turn computed. The times leave out each
chat's first turn.
"""

import argparse
import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.servers import timed
from daybreak_core.architectures.registry import open_model
from daybreak_core.settings import Settings
from kvstore.keys import BLOCK_TOKENS
from testkit.mesh.processes import SMOLLM, Mesh

WORKERS, CLIENTS = 4, 2
OPENING, QUESTION, REPLY = 384, 48, 16


def run(mesh: Mesh, chats: int, turns: int) -> tuple[float, list[float], list[list[int]]]:
    """Run the chats. Return the hit rate, the first-token times of later turns, and the histories."""
    rng = random.Random(0)
    histories = [rng.choices(range(10, 250), k=OPENING) for _ in range(chats)]
    reusable, waits = 0, []

    def speak(history: list[int]) -> float:
        timing = timed(mesh.http, prompt=history, max_tokens=REPLY, ignore_eos=True, return_token_ids=True)
        history += timing.token_ids
        return timing.first_token

    with ThreadPoolExecutor(CLIENTS) as clients:
        for turn in range(turns):
            for history in histories:
                reusable += (len(history) - 1) // BLOCK_TOKENS if turn else 0  # The last token has no KV.
                history += rng.choices(range(10, 250), k=QUESTION)
            seconds = list(clients.map(speak, rng.sample(histories, chats)))
            waits += seconds if turn else []
    return mesh.total("cached_tokens") / BLOCK_TOKENS / reusable, waits, histories


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--chats", type=int, default=16)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    length = OPENING + arguments.turns * (QUESTION + REPLY)
    paged = open_model(Settings(model=arguments.model)).architecture.state.paged
    token_bytes = 2 * sum(state.heads * state.width // state.pool for state in paged)
    flags = (
        *(arguments.model, "--prefill", 0, "--decode", WORKERS, "--threads", 1, "--max-model-len", length),
        *("--kv-cache-memory-bytes", arguments.chats // WORKERS * length * token_bytes),
    )
    print("| Setup | Reusable blocks hit | First token: mean, median, 90th percentile (ms) |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        setups = {
            "Round-robin, no store node": ("--round-robin",),
            "Routing by cost, no store node": (),
            "Routing by cost, with a store node": ("--kv-dir", folder),
        }
        first = None
        for name, setup in setups.items():
            with Mesh(*flags, *setup, echo=False) as mesh:
                rate, waits, histories = run(mesh, arguments.chats, arguments.turns)
            first = first or histories
            assert histories == first, "The replies differ."
            figures = statistics.mean(waits), statistics.median(waits), statistics.quantiles(waits, n=10)[-1]
            print(f"| {name} | {rate:.1%} | {', '.join(f'{1000 * x:.0f}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    main()
