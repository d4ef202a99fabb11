"""The queue's policy, on a clock that the test turns."""

import random
from collections import Counter

import pytest

from daybreak_core.key_file import Terms
from gateway.admission.queue import FAIRNESS_SECONDS, PATIENCE_SECONDS, Admission, Ticket
from gateway.admission.tenants import Tenant
from gateway.errors import OverloadedError

ANN, BOB, CAT = (Tenant(name, Terms(share=share)) for name, share in (("ann", 1), ("bob", 1), ("cat", 2)))


class Room:
    def __init__(self, seats, queue=4):
        self.seats, self.kv_is_full, self.now = seats, False, 100.0
        self.admission = Admission(self, queue, lambda: self.now)
        self.seated = []

    def send(self, tenant, priority=0):
        with self.admission.entering(tenant, priority):
            ticket = Ticket(
                tenant, priority, lambda: self.seated.append(ticket), lambda: self.seated.remove(ticket)
            )
        self.admission.join(ticket)
        return ticket

    def flood(self, tenant, priority=0):
        tickets = []
        with pytest.raises(OverloadedError):
            while True:
                tickets.append(self.send(tenant, priority))
        return tickets

    def finish(self, ticket):
        if ticket in self.seated:
            self.seated.remove(ticket)
        self.admission.leave(ticket)

    def wait(self, seconds):
        self.now += seconds
        self.admission.review()

    def shares(self):
        return Counter(ticket.tenant.name for ticket in self.seated)


@pytest.mark.parametrize("queue", [0, 4])
async def test_each_tenants_queue_is_bounded(queue):
    room = Room(3, queue)
    assert (len(room.flood(ANN)), len(room.flood(BOB))) == (3 + queue, queue)


async def test_choices_that_are_being_tokenized_have_their_places():
    room = Room(1, queue=4)
    with room.admission.entering(ANN, 0, choices=3):
        assert len(room.flood(ANN)) == 2


async def test_the_hint_grows_with_the_wait():
    room = Room(1)
    room.flood(ANN)
    room.wait(8)
    with pytest.raises(OverloadedError) as refusal:
        room.send(ANN)
    assert refusal.value.retry_after == 4


async def test_ever_more_urgent_requests_at_most_double_the_queue():
    room = Room(1)
    for priority in range(0, -20, -1):
        room.flood(ANN, priority)
    assert room.admission.waiting == 8


async def test_a_flood_gives_up_the_shares_of_others_whatever_its_priority():
    room = Room(8, 20)
    room.flood(ANN, priority=-100)
    room.flood(BOB)
    room.flood(CAT)
    assert room.shares() == {"ann": 8}
    room.wait(FAIRNESS_SECONDS)
    for _ in range(10):
        assert room.shares() == {"ann": 2, "bob": 2, "cat": 4}
        room.finish(room.seated[0])
        room.wait(1)


async def test_tenants_take_turns_at_one_seat():
    room, order = Room(1), ""
    room.flood(ANN)
    room.flood(BOB)
    for _ in range(6):
        room.wait(0.1)
        order += room.seated[0].tenant.name[0]
        room.finish(room.seated[0])
    assert order in ("ababab", "aababa")


async def test_urgency_preempts_the_newest_of_the_least_urgent():
    room = Room(3)
    old, new, usual = room.send(ANN, 5), room.send(ANN, 5), room.send(ANN)
    urgent = room.send(ANN, 1)
    assert room.seated == [old, usual, urgent]
    room.finish(urgent)
    assert room.seated == [old, usual, new]


async def test_urgency_starves_nobody():
    room = Room(1)
    patient, start = room.send(ANN, 9), room.now
    room.send(ANN)
    while patient not in room.seated:
        room.send(ANN)
        room.wait(1)
        room.finish(room.seated[0])
    room.send(ANN, -9)
    assert (room.seated, room.now - start) == ([patient], PATIENCE_SECONDS)


async def test_nothing_is_seated_above_the_watermark():
    room = Room(8)
    first = room.send(ANN)
    room.kv_is_full = True
    assert (len(room.flood(ANN)), room.seated) == (4, [first])
    room.kv_is_full = False
    room.wait(0)
    assert len(room.seated) == 5


@pytest.mark.parametrize("seed", range(20))
async def test_any_traffic_fills_the_seats_and_leaves_nothing(seed):
    rng, room, live = random.Random(seed), Room(1 + seed % 5, queue=1000), []
    for _ in range(300):
        if live and rng.random() < 0.45:
            room.finish(live.pop(rng.randrange(len(live))))
        else:
            live.append(room.send(rng.choice([ANN, BOB, CAT]), rng.randrange(3)))
        room.wait(rng.choice([0, 0.3, 4]))
        assert len(set(room.seated)) == len(room.seated) == min(len(live), room.seats)
        assert room.admission.waiting == len(live) - len(room.seated)
    for ticket in live:
        room.finish(ticket)
    assert not room.admission._lines
