"""Measures the cache hits left after a store node dies, and the data that moves when a node joins.

    python -m benchmarks.kv_cache.replicas [--prompts 60]

Three store nodes keep two replicas of prompts of 20 blocks each. One node is killed and the prompts are sent
again at once. It is then restarted, and a fourth node joins: that node should take a quarter of the copies,
and nothing should move between the other three. The model is a tiny random one. Its only worker has room for
just a few prompts, so every hit comes from the store.
"""

import argparse
import contextlib
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from daybreak_cli.launcher.private_redis import PrivateRedis
from testkit.checkpoints import write_checkpoint
from testkit.mesh.processes import Mesh, Server, eventually

BLOCKS = 20  # Per prompt.
REPLICAS = 2


@dataclass(frozen=True)
class Result:
    blocks: int
    moved_share: float  # The share of all copies that moved to the fourth node.
    moved_between_old: int  # The bytes that the other three nodes received meanwhile.
    hits_after_kill: int


def measure(model: Path, folder: Path, count: int, *flags: object) -> Result:
    prompts = [random.Random(n).choices(range(256), k=32 * BLOCKS + 1) for n in range(count)]
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(PrivateRedis())
        sizes = ("--max-model-len", 32 * (BLOCKS + 1), "--max-num-seqs", 1)
        mesh = stack.enter_context(
            Mesh(model, *flags, *sizes, "--prefill", 0, "--redis", redis.url, echo=False)
        )

        def start(name: str) -> Server:
            node = ("--role", "kvstore", "--kv-replicas", REPLICAS, "--kv-dir", folder / name)
            return stack.enter_context(Server(*node, "--redis", redis.url, echo=False))

        def wait_for(nodes: int, entries: int) -> None:
            def is_settled() -> bool:
                held = [node.get("kv_entries") for node in mesh.services("kvstore")]
                return (
                    len(held) == nodes
                    and None not in held
                    and sum(held) == REPLICAS * entries
                    and (not entries or all(held))
                )

            eventually(is_settled, 120)

        def replies() -> list[list[int]]:
            return [mesh.complete(prompt, temperature=0)["choices"][0]["token_ids"] for prompt in prompts]

        def received() -> dict[int, int]:
            return {node["pid"]: node["kv_bytes_received"] for node in mesh.services("kvstore")}

        nodes = [start(name) for name in "abc"]
        wait_for(3, 0)
        cold = replies()
        wait_for(3, blocks := count * BLOCKS)
        nodes[0].process.kill()
        assert replies() == cold
        hits = mesh.total("cached_tokens") // 32
        assert not mesh.total("kv_hits_pages")

        start("a")
        wait_for(3, blocks)
        before, new = received(), start("d").process.pid
        wait_for(4, blocks)
        moved = sum(node["kv_entries"] for node in mesh.services("kvstore") if node["pid"] == new)
        between_old = sum(size - before[pid] for pid, size in received().items() if pid != new)
        return Result(blocks, moved / (REPLICAS * blocks), between_old, hits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompts", type=int, default=60)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_checkpoint("llama", folder / "model")
        result = measure(model, folder, arguments.prompts, "--cache-dir", folder / "packed")
    print(f"Right after the kill, {result.hits_after_kill} of {result.blocks} blocks hit in the store.")
    print(f"The fourth node took {result.moved_share:.1%} of the copies; its share is 25%.")
    print(f"{result.moved_between_old} bytes moved between the other nodes.")


if __name__ == "__main__":
    main()
