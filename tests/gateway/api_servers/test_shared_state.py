"""Compares the state that API servers share with what one process would hold, in the test's own process."""

import asyncio
import os
import random
import socket
import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Histogram

from daybreak_cli.launcher.configuration import resolve
from daybreak_core.errors import SetupError
from daybreak_core.key_file import TenantLimits
from daybreak_core.mesh.addresses import check_port, spare_port
from gateway.admission import queue as queue_module
from gateway.admission.queue import FairQueue, QueueEntry
from gateway.admission.tenants import Tenant
from gateway.api_servers import counts
from gateway.api_servers.link import Link
from gateway.api_servers.merged_metrics import MergedMetrics
from gateway.api_servers.messages import Family, Hello, Start
from gateway.api_servers.queues import Queues
from gateway.api_servers.records import RecordTables
from gateway.api_servers.remote_queue import RemoteQueue, Tickets
from gateway.console.history import ChartHistory
from gateway.ports import reserve_port


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "1000"])
def test_a_bad_count_is_refused_by_name(value):
    with pytest.raises(SetupError, match=f"--api-server-count is '{value}': it must"):
        resolve({"api_server_count": value}, None, {})


def test_a_reserved_port_is_refused_to_others_while_nothing_listens():
    port = spare_port("127.0.0.1", "--port")
    with reserve_port("127.0.0.1", port, "--port"):
        for _ in range(2):
            with pytest.raises(SetupError, match="the port is in use"):
                check_port("127.0.0.1", port, "--port")
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port), reuse_port=True).close()
    check_port("127.0.0.1", port, "--port")


@pytest.mark.parametrize("seed", range(3))
def test_counts_stay_right_as_rows_are_reused_and_processes_end(monkeypatch, seed):
    monkeypatch.setattr(counts, "MAX_ROWS", 8)
    rng, held = random.Random(seed), []  # Each item is a process, a name, its count, and what was added.
    with open(os.memfd_create("counts"), "rb") as file:
        tables = [counts.CountTable(file.fileno(), 3) for _ in range(3)]
        for _ in range(500):
            process = rng.randrange(3)
            if len(held) < 8 and rng.random() < 0.6:
                name, amount = f"tenant {rng.randrange(20)}", rng.randrange(1, 2**40)
                held.append((process, name, tables[process].open(process, name), amount))
                held[-1][2].add(amount)
            elif rng.random() < 0.1:
                held = [each for each in held if each[0] != process]
                tables[0].clear(process)
            elif held:
                rng.shuffle(held)
                held[-1][2].add(-held[-1][3])
                held.pop()
            expected = [sum(other[3] for other in held if other[1] == each[1]) for each in held]
            assert [each[2].total for each in held] == expected


@pytest.mark.parametrize("seed", range(5))
async def test_the_coordinators_queue_decides_as_a_local_queue_does(monkeypatch, seed):
    monkeypatch.setattr(queue_module, "FAIRNESS_SECONDS", 0)  # No decision then depends on the clock.
    rng, capacity = random.Random(seed), SimpleNamespace(num_slots=5, kv_is_full=False)
    tenants = [Tenant(name, TenantLimits(share=share)) for name, share in (("ann", 1), ("bob", 2.5))]
    local, queues, links, remotes = FairQueue(capacity, 4), Queues(4), [], []
    for _ in range(3):
        tickets, ends = Tickets(), socket.socketpair()
        coordinator = Link(None)
        coordinator._handle = partial(
            lambda link, m: None if m == Hello() else queues.handle(link, m), coordinator
        )
        links.append(Link(tickets.apply))
        await coordinator.connect(ends[0]), await links[-1].connect(ends[1])
        remotes.append(RemoteQueue(links[-1], tickets, "model:default", capacity))

    async def settle():
        for link in links * 2:  # A reply follows all that was sent before it.
            await link.call(Hello())

    live, running, outcomes = [], [], Counter()  # Each item is a local entry, its twin, and the twin's queue.
    for _ in range(150):
        if live and rng.random() < 0.4:
            entry, twin, remote = live.pop(rng.randrange(len(live)))
            local.leave(entry), remote.leave(twin)
        else:
            entry, remote = QueueEntry(rng.choice(tenants), rng.randrange(3)), rng.choice(remotes)
            twin = QueueEntry(entry.tenant, entry.priority)
            is_refused = await local.try_reserve([entry]) is not None
            assert is_refused == (await remote.try_reserve([twin]) is not None)
            outcomes["refused"] += is_refused
            if not is_refused:
                live.append((entry, twin, remote))
                local.join(entry), remote.join(twin)
        while True:
            await settle()
            assert [each[0].has_slot.is_set() for each in live] == [
                each[1].has_slot.is_set() for each in live
            ]
            preempted = [each for each in running if each in live and not each[0].has_slot.is_set()]
            running = preempted[1:] + [each for each in live if each[0].has_slot.is_set()]
            if not preempted:
                break
            entry, twin, remote = preempted[0]
            outcomes["preempted"] += 1
            local.leave(entry), local.join(entry), remote.leave(twin), remote.join(twin)
        assert sum(remote.num_waiting for remote in remotes) == local.num_waiting
    assert outcomes["refused"] and outcomes["preempted"]
    for link in links:
        link.close()


async def test_an_idle_processs_outdated_capacity_does_not_hold_back_a_busy_one():
    queues, links, remotes, tenant = Queues(4), [], [], Tenant("ann", TenantLimits())
    for num_slots in (2, 1):  # The second process has yet to hear of a new worker.
        tickets, ends, coordinator = Tickets(), socket.socketpair(), Link(None)
        coordinator._handle = partial(queues.handle, coordinator)
        links.append(Link(tickets.apply))
        await coordinator.connect(ends[0]), await links[-1].connect(ends[1])
        capacity = SimpleNamespace(num_slots=num_slots, kv_is_full=False)
        remotes.append(RemoteQueue(links[-1], tickets, "model:default", capacity))
    (busy, outdated), (first, passing, second) = remotes, (QueueEntry(tenant, 0) for _ in range(3))
    async with asyncio.timeout(10):
        busy.join(first)
        await first.has_slot.wait()
        assert await outdated.try_reserve([passing]) is None
        outdated.leave(passing)
        busy.join(second)
        await second.has_slot.wait()
    busy.leave(first, second)
    for link in links:
        link.close()


async def test_the_coordinator_keeps_no_unused_queue_and_a_new_one_knows_its_capacity():
    queues, tenant, decisions = Queues(4), Tenant("ann", TenantLimits()), []
    coordinator = Link(None)
    coordinator.send = decisions.append
    link = SimpleNamespace(send=partial(queues.handle, coordinator))
    remote = RemoteQueue(link, Tickets(), "model:old", SimpleNamespace(num_slots=1, kv_is_full=False))
    for ticket in range(2):
        remote.join(entry := QueueEntry(tenant, 0))
        assert decisions.pop() == Start(ticket, is_aged=False)
        remote.leave(entry)
        await asyncio.sleep(2 * queue_module.SCHEDULE_SECONDS)  # The timer for capacity reports fires.
        assert not queues._queues
    remote.join(entry)
    queues.remove(coordinator)
    assert not queues._queues


def test_a_table_is_freed_once_it_has_neither_records_nor_a_user():
    theirs = RecordTables()
    ours, key = RecordTables(theirs.apply), ("ann", b"digest")
    held, unused = ours.open("held"), weakref.ref(ours.open("unused"))
    ours.open("bans").put(key, "banned", 60)
    assert [each.open("bans").get(key).value for each in (ours, theirs)] == ["banned"] * 2
    assert [record.value for record in theirs.all()] == ["banned"]
    bans = [weakref.ref(each.open("bans")) for each in (ours, theirs)]
    ours.open("bans").discard(key)
    assert all(table() is None for table in (unused, *bans)) and ours.open("held") is held


def test_merged_histograms_equal_one_that_saw_everything_despite_restarts():
    def histogram():
        return Histogram("seconds", "Help.", ["reason"], registry=CollectorRegistry())

    def values(families):
        samples = (sample for family in families for sample in family.samples)
        return {(s.name, *s.labels.values()): s.value for s in samples if s.name != "seconds_created"}

    rng, whole, parts, merged = (
        random.Random(0),
        histogram(),
        [histogram() for _ in range(3)],
        MergedMetrics(),
    )
    for _ in range(200):
        part, reason, seconds = parts[index := rng.randrange(3)], str(rng.randrange(4)), rng.randrange(64) / 8
        part.labels(reason).observe(seconds), whole.labels(reason).observe(seconds)
        [family] = part.collect()
        merged.update(part, [Family("seconds", "Help.", "histogram", [each[:3] for each in family.samples])])
        assert values(merged.collect()) == values(whole.collect())
        if rng.random() < 0.1:
            merged.remove(part)
            parts[index] = histogram()


def test_a_revisions_series_go_when_the_last_process_drops_it():
    def report(**counts):
        samples = [("n_total", {"model_name": "m", "revision": name}, n) for name, n in counts.items()]
        return [Family("n", "Help.", "counter", samples)]

    def shown():
        return {
            sample.labels["revision"]: sample.value for each in merged.collect() for sample in each.samples
        }

    merged = MergedMetrics()
    merged.update("a", report(v1=3, v2=1)), merged.update("b", report(v1=4)), merged.update("a", report(v2=2))
    assert shown() == {"v1": 7, "v2": 2}
    merged.update("b", report())
    assert shown() == {"v2": 2}


def test_merged_charts_weigh_each_process_by_its_requests():
    random.seed(0)
    whole, merged, busy, quiet = (ChartHistory(0) for _ in range(4))
    for step, latency in enumerate(np.random.default_rng(0).uniform(1, 2, 6000)):
        part, latency = (busy, latency) if step % 10 else (quiet, latency + 1)
        for history in (whole, part):
            (
                history.record_request(step / 200, latency, None, 10, step % 7),
                history.record_tokens(step / 200, 3),
            )
        if step % 333 == 0 or step == 5999:
            merged.merge(step / 200, busy.take()), merged.merge(step / 200, quiet.take())
            merged.describe(step / 200)
    found, expected = merged.describe(30), whole.describe(30)
    for name in ("tokens_per_second", "hit_rate"):
        assert [each.get(name) for each in found["points"]] == [each.get(name) for each in expected["points"]]
    assert found["minute"]["first_token_p50"] == pytest.approx(1 + 0.5 / 0.9, abs=0.1)
    assert found["minute"]["first_token_p95"] == pytest.approx(2.5, abs=0.25)
