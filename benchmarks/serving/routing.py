"""Measures the gateway's time to hash a prompt, look it up and choose workers, in a large simulated mesh.

python -m benchmarks.serving.routing [--workers 200] [--blocks 1000000] [--tokens 8000]

Redis, the member list and the gateway's code are real. The workers are records and index entries.
"""

import argparse
import asyncio
import random
import sys
import time

import numpy as np

from daybreak_cli.launcher.private_redis import PrivateRedis
from daybreak_core.mesh import membership
from daybreak_core.mesh.bandwidth_probe import LinkEstimate
from daybreak_core.mesh.membership import Member, Membership
from daybreak_core.mesh.node import join
from daybreak_core.settings import DEFAULT_REVISION, Settings
from gateway.requests.prompts import Prompt
from gateway.routing.costs import RouteQuery
from gateway.routing.planner import Planner
from gateway.routing.router import Router
from kvstore.frame import FrameKind
from kvstore.index import set_name
from kvstore.keys import BLOCK_TOKENS, KeyChain

FINGERPRINT, LIMIT_MS, ROUNDS = b"weights", 5, 300
SYSTEM_TOKENS, STORE_NODES = 1024, 3
LINK = LinkEstimate(0.0005, 2e9)  # The simulated workers have no link to measure.


def keys_of(tokens):
    chain = KeyChain(FINGERPRINT, "default")
    chain.extend(np.array(tokens, np.int32))
    return chain.keys


async def populate(node, settings, args, system, chats):
    """Fill Redis with simulated members and their cached blocks.

    Every worker has the system prompt, and four have each chat's earlier turns. The store nodes have them
    all.
    """
    names = [f"{'prefill' if n % 4 == 0 else 'decode'}-{n}" for n in range(args.workers)]
    held = {name: keys_of(system) for name in names}
    for chat in chats:
        for turn, name in enumerate(random.sample(names, 4), 1):
            held[name] += keys_of(chat[: len(chat) - 500 * turn])
    stored = list({key for keys in held.values() for key in keys})
    held |= {f"kvstore-{n}": stored[n::STORE_NODES] for n in range(STORE_NODES)}
    for number, (name, keys) in enumerate(held.items()):
        keys = set(keys)
        keys |= {random.randbytes(32) for _ in range(args.blocks // args.workers - len(keys))}
        await node.redis.sadd(set_name(node.key_prefix, name), *map(FrameKind.BLOCK.of, keys))
        facts = {"model": "model", "fingerprint": FINGERPRINT.hex(), "block_bytes": 50_000 * BLOCK_TOKENS}
        member = Member(name, name.partition("-")[0], 0, f"host-{number}:7000", state="ready", **facts)
        await Membership(node.redis, settings, member).announce(member)


async def measure(url, args):
    settings = Settings(redis=url, route="auto", mesh_token="bench")
    membership.EXPIRY_SECONDS = 600  # Nothing renews the workers' records.
    system = random.choices(range(50_000), k=SYSTEM_TOKENS)

    def prompts(start):
        return [start + random.choices(range(50_000), k=args.tokens - len(start)) for _ in range(ROUNDS)]

    cases = {
        "a chat's next turn": prompts(system),
        "a new chat": prompts(system),
        "nothing cached": prompts([]),
    }
    async with join(settings, "gateway") as node:
        await populate(node, settings, args, system, cases["a chat's next turn"])
        await node.start(model="model")
        router = Router(node, "model", DEFAULT_REVISION, ["decode"])
        router.links.between = lambda receiver, sender: LINK
        following = asyncio.create_task(router.run())
        await asyncio.sleep(1)
        assert len(router.usable("prefill") + router.usable("decode")) == args.workers
        for load in (router.loads.of[member.id] for member in node.members.all()):
            load.call_count.add(random.randrange(20, 24))
            load.last_turn = 1
            load.rate, load.rate_expires_at = random.uniform(9000, 11_000), float("inf")
        planner, medians = Planner(settings, node, router), []
        for name, case in cases.items():
            times, hits = [], 0
            for tokens in case:
                start = time.perf_counter()
                held = await planner.look_up("default", Prompt(tokens), None)
                planner.plan(RouteQuery(len(tokens), held), None)
                times.append(1000 * (time.perf_counter() - start))
                hits += held.longest * BLOCK_TOKENS
            median, p99 = np.percentile(times, [50, 99])
            print(f"{name:20} median {median:.2f} ms, p99 {p99:.2f} ms, {hits // ROUNDS} tokens found")
            medians.append(median)
        following.cancel()
    return max(medians)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=200)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--tokens", type=int, default=8000)
    args = parser.parse_args()
    with PrivateRedis() as server:
        if asyncio.run(measure(server.url, args)) > LIMIT_MS:
            sys.exit(f"That is over {LIMIT_MS} ms.")


if __name__ == "__main__":
    main()
