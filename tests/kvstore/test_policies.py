"""Eviction, placement and the sharing out of a fetch, none of which needs a service."""

import random
from collections import Counter

import pytest

from daybreak_core.mesh.membership import Member
from kvstore.eviction import Entry, Ledger, room_for, worth_of_use
from kvstore.fetch import Source, gather
from kvstore.frame import FrameError, Kind, Label
from kvstore.placement import Placement

SIZE = 4000


def chain(name, blocks, worth=0.0):
    return [Entry(f"{name} {depth}".encode(), SIZE, depth, worth) for depth in range(blocks)]


@pytest.mark.parametrize("seed", range(10))
def test_a_ledger_keeps_its_budget_and_only_the_heads_of_chains(seed):
    rng, ledger, held = random.Random(seed), Ledger(60 * room_for(SIZE)), set()
    for _ in range(400):
        # A tree: the path's first steps decide which blocks it shares. This node owns two keys in three.
        path = "".join(rng.choice("aab") if depth % 4 == 0 else "-" for depth in range(rng.randint(1, 70)))
        worth = worth_of_use(32 * len(path), rng.randint(-3, 3))
        use = [Entry(path[: d + 1].encode(), SIZE, d, worth) for d in range(len(path)) if d % 3 != 1]
        admitted, evicted = ledger.offer(use)
        assert held >= set(evicted) and held.isdisjoint(entry.name for entry in admitted)
        held = held - set(evicted) | {entry.name for entry in admitted}
        assert len(held) * room_for(SIZE) == ledger.used <= ledger.budget
        assert all(name[: d + 1] in held for name in held for d in range(len(name)) if d % 3 != 1)


@pytest.mark.parametrize(
    "uses",
    [[0.0, 0.0, 0.0], [worth_of_use(0, priority=-2)], [worth_of_use(30_000, priority=0)]],
    ids=["reuse", "priority", "cost"],
)
def test_an_older_chain_that_is_worth_more_stays_but_not_for_ever(uses):
    ledger = Ledger(40 * room_for(SIZE))
    for worth in uses:
        ledger.offer(chain("dear", 4, worth))
    for number in range(10):
        ledger.offer(chain(number, 4))
    assert b"dear 3" in ledger and b"0 0" not in ledger
    for number in range(10, 30):
        ledger.offer(chain(number, 4))
    assert b"dear 0" not in ledger


def test_a_copy_is_no_use():
    ledger = Ledger(1 << 20)
    ledger.offer(chain("a", 1))
    before = ledger.entry(b"a 0")
    assert ledger.offer(chain("a", 2), is_copy=True) == (chain("a", 2)[1:], [])
    assert ledger.entry(b"a 0") == before


def test_a_new_node_takes_its_share_and_nothing_else_moves():
    nodes = [Member(f"n{n}", "kvstore", 0, "", placement=f"{n:016x}", replicas=2) for n in range(4)]
    before, after = Placement(nodes[:3]), Placement(nodes[::-1])
    names = [random.Random(n).randbytes(33) for n in range(4000)]
    for name in names:
        assert set(after.owners(name)) - set(before.owners(name)) <= {nodes[3]}
    copies = Counter(owner for name in names for owner in after.owners(name))
    assert all(1850 < copies[node] < 2150 for node in nodes)


@pytest.mark.parametrize("seed", range(30))
async def test_a_fetch_gets_as_far_as_any_holder_can_take_it(seed):
    rng, calls = random.Random(seed), Counter()
    labels = [Label(Kind.BLOCK, bytes([n]), 1) for n in range(40)]
    gone = {name: set(rng.sample(labels, rng.choice([0, 0, 1, 9]))) for name in "abcd"}
    dead = set(rng.sample("abcd", rng.choice([0, 0, 1, 2])))

    def source(name):
        async def read(wanted):
            calls[name] += 1
            for label in wanted:
                if name in dead:
                    raise FrameError("it is dead")
                if label in gone[name]:
                    return
                yield label, label.key

        return Source(name, read, rng.randrange(2))

    everyone = [source(name) for name in "abcd"]
    sources = [rng.sample(everyone, 2) for _ in labels]
    can_be_had = [
        any(s.name not in dead and label not in gone[s.name] for s in holders)
        for label, holders in zip(labels, sources, strict=True)
    ]
    reach = [*can_be_had, False].index(False)
    assert [frame async for frame in gather(labels, sources)] == [(x, x.key) for x in labels[:reach]]
    if not dead and not any(gone.values()):
        assert set(calls.values()) == {1}
