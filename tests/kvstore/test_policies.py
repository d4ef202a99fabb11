"""Tests eviction, placement, and the division of a fetch among sources, none of which needs a service."""

import random
from collections import Counter

import pytest

from daybreak_core.mesh.membership import Member
from kvstore.eviction import Entry, EvictionPolicy, charged_bytes, weight_of_use
from kvstore.fetch import KVSource, gather_frames
from kvstore.frame import FrameError, FrameHeader, FrameKind
from kvstore.placement import RendezvousHash

SIZE = 4000


def chain(name, blocks, weight=0.0):
    return [Entry(f"{name} {depth}".encode(), SIZE, depth, weight) for depth in range(blocks)]


@pytest.mark.parametrize("seed", range(10))
def test_the_eviction_policy_keeps_its_budget_and_only_the_heads_of_chains(seed):
    rng, policy, held = random.Random(seed), EvictionPolicy(60 * charged_bytes(SIZE)), set()
    for _ in range(400):
        # Prefixes form a tree: a path's first steps decide which blocks it shares. This node owns two keys in
        # three.
        path = "".join(rng.choice("aab") if depth % 4 == 0 else "-" for depth in range(rng.randint(1, 70)))
        weight = weight_of_use(32 * len(path), rng.randint(-3, 3))
        use = [Entry(path[: d + 1].encode(), SIZE, d, weight) for d in range(len(path)) if d % 3 != 1]
        admitted, evicted = policy.admit(use)
        assert held >= set(evicted) and held.isdisjoint(entry.name for entry in admitted)
        held = held - set(evicted) | {entry.name for entry in admitted}
        assert len(held) * charged_bytes(SIZE) == policy.used <= policy.budget
        assert all(name[: d + 1] in held for name in held for d in range(len(name)) if d % 3 != 1)


@pytest.mark.parametrize(
    "uses",
    [[0.0, 0.0, 0.0], [weight_of_use(0, priority=-2)], [weight_of_use(30_000, priority=0)]],
    ids=["reuse", "priority", "cost"],
)
def test_an_older_chain_that_has_more_value_stays_but_not_for_ever(uses):
    policy = EvictionPolicy(40 * charged_bytes(SIZE))
    for weight in uses:
        policy.admit(chain("dear", 4, weight))
    for number in range(10):
        policy.admit(chain(number, 4))
    assert b"dear 3" in policy and b"0 0" not in policy
    for number in range(10, 30):
        policy.admit(chain(number, 4))
    assert b"dear 0" not in policy


def test_a_rebalanced_copy_does_not_count_as_a_use():
    policy = EvictionPolicy(1 << 20)
    policy.admit(chain("a", 1))
    before = policy.entry(b"a 0")
    assert policy.admit(chain("a", 2), is_copy=True) == (chain("a", 2)[1:], [])
    assert policy.entry(b"a 0") == before


def test_a_new_node_takes_its_share_and_nothing_else_moves():
    nodes = [Member(f"n{n}", "kvstore", 0, "", placement=f"{n:016x}", replicas=2) for n in range(4)]
    before, after = RendezvousHash(nodes[:3]), RendezvousHash(nodes[::-1])
    names = [random.Random(n).randbytes(33) for n in range(4000)]
    for name in names:
        assert set(after.owners(name)) - set(before.owners(name)) <= {nodes[3]}
    copies = Counter(owner for name in names for owner in after.owners(name))
    assert all(1850 < copies[node] < 2150 for node in nodes)


@pytest.mark.parametrize("seed", range(30))
async def test_a_fetch_gets_as_far_as_any_source_can_take_it(seed):
    rng, calls = random.Random(seed), Counter()
    headers = [FrameHeader(FrameKind.BLOCK, bytes([n]), 1) for n in range(40)]
    gone = {name: set(rng.sample(headers, rng.choice([0, 0, 1, 9]))) for name in "abcd"}
    dead = set(rng.sample("abcd", rng.choice([0, 0, 1, 2])))

    def source(name):
        async def read(wanted):
            calls[name] += 1
            for header in wanted:
                if name in dead:
                    raise FrameError("it is dead")
                if header in gone[name]:
                    return
                yield header, header.key

        return KVSource(name, read, rng.randrange(2))

    everyone = [source(name) for name in "abcd"]
    sources = [rng.sample(everyone, 2) for _ in headers]
    can_be_had = [
        any(s.name not in dead and header not in gone[s.name] for s in holders)
        for header, holders in zip(headers, sources, strict=True)
    ]
    reach = [*can_be_had, False].index(False)
    assert [frame async for frame in gather_frames(headers, sources)] == [(x, x.key) for x in headers[:reach]]
    if not dead and not any(gone.values()):
        assert set(calls.values()) == {1}
