"""Tests the scheduling policy of FairQueue, with a simulated clock."""

import asyncio
import random
from collections import Counter

import pytest

from daybreak_core.key_file import TenantLimits
from gateway.admission.queue import (
    AGING_SECONDS,
    FAIRNESS_SECONDS,
    Capacity,
    FairQueue,
    PreemptedError,
    QueueEntry,
)
from gateway.admission.tenants import Tenant

ANN, BOB, CAT = (
    Tenant(name, TenantLimits(share=share)) for name, share in (("ann", 1), ("bob", 1), ("cat", 2))
)


class Scheduling(Capacity):
    """Plays the workers, the clock and the choices' coroutines for a FairQueue."""

    kv_is_full = False

    def __init__(self, slots, queue=4):
        self.slots, self.now = slots, 100.0
        self.queue = FairQueue(self, queue, lambda: self.now)
        self.live, self.running = [], []  # The second is in the order in which the entries got their slots.

    @property
    def num_slots(self):
        return self.slots

    def send(self, tenant, priority=0):
        assert not self.queue.is_full(tenant, priority)
        self.live.append(entry := QueueEntry(tenant, priority))
        self.queue.join(entry)
        self._react()
        return entry

    def flood(self, tenant, priority=0):
        entries = []
        while not self.queue.is_full(tenant, priority):
            entries.append(self.send(tenant, priority))
        return entries

    def finish(self, entry):
        self.live.remove(entry)
        self.queue.leave(entry)
        self._react()

    def wait(self, seconds):
        self.now += seconds
        self.queue.schedule()
        self._react()

    def _react(self):
        """Note which entries have a slot, and make preempted ones join again."""
        while True:
            queued = [e for each in self.queue._queues.values() for e in (*each.waiting, *each.running)]
            if not (preempted := [entry for entry in self.live if entry not in queued]):
                break
            self.queue.join(preempted[0])
        self.running = [e for e in dict.fromkeys(self.running + self.live) if e.has_slot.is_set()]

    def shares(self):
        return Counter(entry.tenant.name for entry in self.running)


@pytest.mark.parametrize("queue", [0, 4])
async def test_each_tenants_queue_is_bounded(queue):
    mesh = Scheduling(3, queue)
    assert (len(mesh.flood(ANN)), len(mesh.flood(BOB))) == (3 + queue, queue)


async def test_choices_that_are_being_tokenized_have_their_places():
    mesh = Scheduling(1, queue=4)
    mesh.queue.reserve(*(QueueEntry(ANN, 0) for _ in range(3)))
    assert len(mesh.flood(ANN)) == 2


async def test_the_hint_grows_with_the_wait():
    mesh = Scheduling(1)
    mesh.flood(ANN)
    mesh.wait(8)
    assert mesh.queue.is_full(ANN, 0) and mesh.queue.retry_after(ANN) == 4


async def test_ever_more_urgent_requests_at_most_double_the_queue():
    mesh = Scheduling(1)
    for priority in range(0, -20, -1):
        mesh.flood(ANN, priority)
    assert mesh.queue.num_waiting == 8


async def test_a_flood_gives_up_the_shares_of_others_whatever_its_priority():
    mesh = Scheduling(8, 20)
    mesh.flood(ANN, priority=-100)
    mesh.flood(BOB)
    mesh.flood(CAT)
    assert mesh.shares() == {"ann": 8}
    mesh.wait(FAIRNESS_SECONDS)
    for _ in range(10):
        assert mesh.shares() == {"ann": 2, "bob": 2, "cat": 4}
        mesh.finish(mesh.running[0])
        mesh.wait(1)


async def test_tenants_take_turns_at_one_slot():
    mesh, order = Scheduling(1), ""
    mesh.flood(ANN)
    mesh.flood(BOB)
    for _ in range(6):
        mesh.wait(0.1)
        order += mesh.running[0].tenant.name[0]
        mesh.finish(mesh.running[0])
    assert order in ("ababab", "aababa")


async def test_urgency_preempts_the_newest_of_the_least_urgent():
    mesh = Scheduling(3)
    old, new, usual = mesh.send(ANN, 5), mesh.send(ANN, 5), mesh.send(ANN)
    urgent = mesh.send(ANN, 1)
    assert mesh.running == [old, usual, urgent]
    mesh.finish(urgent)
    assert mesh.running == [old, usual, new]


async def test_urgency_starves_nobody():
    mesh = Scheduling(1)
    unurgent, start = mesh.send(ANN, 9), mesh.now
    mesh.send(ANN)
    while unurgent not in mesh.running:
        mesh.send(ANN)
        mesh.wait(1)
        mesh.finish(mesh.running[0])
    mesh.send(ANN, -9)
    assert (mesh.running, mesh.now - start) == ([unurgent], AGING_SECONDS)


async def test_nothing_starts_above_the_watermark():
    mesh = Scheduling(8)
    first = mesh.send(ANN)
    mesh.kv_is_full = True
    assert (len(mesh.flood(ANN)), mesh.running) == (4, [first])
    mesh.kv_is_full = False
    mesh.wait(0)
    assert len(mesh.running) == 5


@pytest.mark.parametrize("seed", range(20))
async def test_any_traffic_fills_the_slots_and_leaves_nothing(seed):
    rng, mesh, live = random.Random(seed), Scheduling(1 + seed % 5, queue=1000), []
    for _ in range(300):
        if live and rng.random() < 0.45:
            mesh.finish(live.pop(rng.randrange(len(live))))
        else:
            live.append(mesh.send(rng.choice([ANN, BOB, CAT]), rng.randrange(3)))
        mesh.wait(rng.choice([0, 0.3, 4]))
        assert len(set(mesh.running)) == len(mesh.running) == min(len(live), mesh.slots)
        assert mesh.queue.num_waiting == len(live) - len(mesh.running)
    for entry in live:
        mesh.finish(entry)
    assert not mesh.queue._queues


async def test_preemption_interrupts_the_victim_in_its_own_task():
    mesh = Scheduling(1)
    victim = mesh.send(ANN, 5)
    with pytest.raises(PreemptedError):
        async with victim.preemption.scope():
            mesh.send(ANN, 0)
            await asyncio.sleep(10)
    assert not asyncio.current_task().cancelling()
