"""Tests which workers the cost model picks, given their loads, cached prefixes and links."""

import contextlib
import math
import random
import time
from collections import Counter

import pytest

from daybreak.v1.worker_stream_pb2 import PrefillLoad
from daybreak_core.mesh.bandwidth_probe import LinkEstimate
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.zones import reaches
from gateway.routing.bandwidth import LinkEstimates
from gateway.routing.costs import CostModel, RouteQuery
from gateway.routing.worker_load import WorkerLoads
from kvstore.lookup import PrefixHits

FAST, SLOW = LinkEstimate(0.001, 1e9), LinkEstimate(0.02, 1e6)


class Mesh:
    """Simulates workers, given as ROLE_ZONE[_SUFFIX]=tokens per second. A token's KV cache takes 10 kB."""

    def __init__(self, uplink=FAST, **rates):
        self.uplink, self.loads, self.members = uplink, WorkerLoads(), []
        for name, rate in rates.items():
            role, zone, *_ = name.split("_")
            self.members.append(Member(name, role, 0, f"{name}:1", zone, max_num_seqs=8, block_bytes=320_000))
            with self.loads.busy(self.members[-1]) as call:
                call.record(PrefillLoad(prompt_tokens_per_second=rate), True)

    def plan(self, tokens, held=None, stored=0, may_be_local=True, **facts):
        task = RouteQuery(
            tokens, PrefixHits({name: n // 32 for name, n in (held or {}).items()}, stored // 32), **facts
        )
        costs = CostModel(
            task, self.members, self.loads.of, lambda a, b: FAST if a.zone == b.zone else self.uplink
        )
        prefills, decodes = ([m for m in self.members if m.role == role] for role in ("prefill", "decode"))
        return costs.plan(prefills, decodes, may_be_local=may_be_local)

    def serve(self, *arguments, **options):
        plan = self.plan(*arguments, **options)
        for member in filter(None, (plan.prefill, plan.decode)):
            with self.loads.busy(member):
                pass
        return plan


@pytest.mark.parametrize(("uplink", "route"), [(FAST, "split"), (SLOW, "local")])
def test_the_cloud_is_used_only_over_a_link_that_is_faster_than_computing(uplink, route):
    mesh = Mesh(uplink, prefill_cloud=10_000, decode_edge=300)
    plan = mesh.plan(4000, {"prefill_cloud": 3200})
    assert (plan.route, plan.slow_zones) == (route, {"cloud"} if uplink is SLOW else set())
    assert mesh.plan(4000, may_be_local=False).route == "split"
    assert mesh.plan(4000, is_prompt_only=True).decode is None


async def test_a_burst_takes_no_more_of_a_slow_uplink_than_is_worth_it():
    mesh, links = Mesh(prefill_cloud=10_000, decode_edge=300), LinkEstimates(None)
    links._links["edge", "cloud", False], links._due["edge", "cloud", False] = SLOW, math.inf
    routes = Counter()
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            mesh.uplink = links.between(*mesh.members[::-1])
            routes[(plan := mesh.plan(1000)).route] += 1
            stack.enter_context(mesh.loads.busy(plan.prompt_worker, plan.seconds))
            if plan.prefill:
                stack.enter_context(links.transferring(plan.decode, plan.prefill, plan.transfer_bytes))
    # Each prompt takes 10 s over the link or 3.3 s at the edge, so using both finishes all in 40 s.
    assert routes == {"split": 4, "local": 12}
    assert links.between(*mesh.members[::-1]) == SLOW


def test_decode_computes_a_short_new_part_itself_and_a_long_one_only_if_prefill_is_busy():
    mesh, held = Mesh(prefill_a=1000, decode_a=1000), {"decode_a": 8000}
    assert (mesh.plan(8020, held).route, mesh.plan(12_000, held).route) == ("local", "split")
    mesh.loads.of["prefill_a"].free_at = time.monotonic() + 2
    assert mesh.plan(12_000, held).route == "local"
    with mesh.loads.busy(mesh.members[1]) as call:
        assert mesh.plan(12_000, held).route == "local"  # Another prompt adds only a wait.
        call.record(PrefillLoad(), True)
        assert mesh.plan(12_000, held).route == "split"
    assert mesh.plan(12_000, held).route == "local"


def test_a_prompt_goes_to_its_prefix_until_the_queue_there_costs_more():
    mesh = Mesh(prefill_a_1=1000, prefill_a_2=1000, decode_a_1=1000, decode_a_2=1000)
    held = {"prefill_a_2": 4000, "decode_a_2": 4000}
    for _ in range(3):
        plan = mesh.serve(5000, held)
        assert (plan.prefill.id, plan.decode.id) == tuple(held)
    with mesh.loads.busy(plan.prefill, prefill_seconds=3):
        assert mesh.plan(5000, held).prefill.id == "prefill_a_1"
    assert mesh.plan(5000, held).prefill.id == "prefill_a_2"  # That call was cancelled.


def test_the_faster_worker_is_chosen_and_an_old_rate_is_forgotten():
    mesh = Mesh(prefill_a_1=500, prefill_a_2=1000, decode_a=10)
    assert {mesh.serve(2000).prefill.id for _ in range(4)} == {"prefill_a_2"}
    mesh.loads.of["prefill_a_1"].rate_expires_at = 0
    assert mesh.serve(2000).prefill.id == "prefill_a_1"


def test_new_chats_take_turns_though_one_worker_has_their_system_prompt_and_sessions_stay():
    mesh = Mesh(**{f"decode_a_{n}": 1000 + n for n in range(4)})
    assert len({mesh.serve(1000, {"decode_a_0": 200}).decode for _ in range(4)}) == 4
    homes = [{mesh.serve(20, session=bytes([n])).decode.id for _ in range(3)} for n in range(200)]
    assert {len(home) for home in homes} == {1}
    assert min(Counter(min(home) for home in homes).values()) > 30


def test_a_full_worker_is_passed_over_whatever_it_has_cached():
    mesh = Mesh(decode_a_1=1, decode_a_2=1)
    load = mesh.loads.of["decode_a_1"]
    with mesh.loads.busy(mesh.members[0]):
        for calls, is_full in ((8, False), (1, True)):
            load.call_count.add(calls - load.calls)
            load.record_kv_usage(is_full)
            assert mesh.plan(1000, {"decode_a_1": 992}).decode.id == "decode_a_2"


def test_store_nodes_count_as_a_prefix_for_their_own_zone():
    mesh = Mesh(LinkEstimate(0.02, 1e7), prefill_cloud=10_000, decode_edge=300, kvstore_edge=0)
    assert (mesh.plan(4000).route, mesh.plan(4000, stored=3968).route) == ("split", "local")


@pytest.mark.parametrize("seed", range(50))
def test_no_plan_calls_into_an_edge(seed):
    rng, zones = random.Random(seed), ("edge", "cloud")
    rates = {f"prefill_{rng.choice(zones)}_{n}": rng.uniform(1, 9000) for n in range(rng.randrange(4))}
    rates |= {f"decode_{zone}_{n}": rng.uniform(1, 9000) for zone in [rng.choice(zones)] for n in range(3)}
    mesh = Mesh(rng.choice((FAST, SLOW)), **rates)
    image_zones = frozenset(rng.sample(("cloud", mesh.members[-1].zone), rng.randrange(2)))
    held = {name: rng.randrange(2000) for name in rates}
    plan = mesh.plan(2000, held, may_be_local=rng.random() < 0.5, image_zones=image_zones)
    assert reaches(plan.decode.zone, plan.prompt_worker.zone) and 0 < plan.seconds < math.inf
    assert all(reaches(plan.prompt_worker.zone, zone) for zone in image_zones)
