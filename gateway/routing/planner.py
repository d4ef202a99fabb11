"""From a prompt to the workers for it: the look-up in the index, and the route that the settings allow."""

import asyncio
import copy
from collections.abc import Sequence

import numpy as np

from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from gateway.requests.prompts import Prompt
from gateway.routing.costs import Costs, Plan, Task
from gateway.routing.router import Router
from kvstore.keys import BLOCK_TOKENS, ImageSpan, KeyChain
from kvstore.lookup import Lookup, Prefixes

# Longer prompts are hashed off the event loop.
INLINE_TOKENS = 8192


class Planner:
    def __init__(self, settings: Settings, node: Node, router: Router) -> None:
        self._route, self._round_robin = settings.route, settings.round_robin
        self._router = router
        self._lookup = Lookup(node)
        self.pinned: frozenset[str] = frozenset()

    def pinned_to(self, workers: frozenset[str]) -> "Planner":
        """One that takes these workers while they are usable, and splits if a prefill one is among them."""
        planner = copy.copy(self)
        planner.pinned = workers
        planner._route = "split" if any(m.id in workers for m in self._router.usable("prefill")) else "local"
        return planner

    async def look_up(self, tenant: str, prompt: Prompt, fingerprint: str | None) -> Prefixes:
        """Redis is asked only if its answer could change the plan."""
        prefills, decodes, members = self._candidates(fingerprint)
        if len(prompt.token_ids) <= BLOCK_TOKENS or not self._has_options(prefills, decodes, members):
            return Prefixes()
        worker = (decodes or prefills)[0]

        def keys() -> list[bytes]:
            spans = (ImageSpan(image.digest, image.offset, image.length) for image in prompt.images)
            chain = KeyChain(bytes.fromhex(worker.fingerprint), tenant, spans, prompt.message.cache_salt)
            chain.extend(np.array(prompt.token_ids, np.int32)[:-1])  # The last token is always computed.
            return chain.keys

        chain = await asyncio.to_thread(keys) if len(prompt.token_ids) > INLINE_TOKENS else keys()
        return await self._lookup.prefixes(chain, members, with_snapshot=worker.snapshot_bytes > 0)

    def plan(self, task: Task, fingerprint: str | None) -> Plan | None:
        """None if it needs a decode worker, and there is none."""
        router = self._router
        prefills, decodes, members = self._candidates(fingerprint)
        if task.shunned or (task.route == "local" and decodes):
            prefills = [m for m in prefills if m.id not in task.shunned and task.route != "local"]
            decodes = [m for m in decodes if m.id not in task.shunned] or decodes
        if not decodes and not (task.is_prompt_only and prefills):
            return None
        if self._has_options(prefills, decodes, members):
            costs = Costs(task, members, router.gauges.of, router.links.between)
            return costs.plan(prefills, decodes, may_be_local=not task.route and self._may_be_local(members))
        prefill, decode = (  # The only one of each, unless they are told to take turns.
            min(some, key=lambda member: router.gauges.of[member.id].last_turn, default=None)
            for some in (prefills, decodes)
        )
        return Plan(prefill, None if task.is_prompt_only and prefill else decode)

    def _candidates(self, fingerprint: str | None) -> tuple[list[Member], list[Member], list[Member]]:
        """Who may prefill, who may decode, and who may hold blocks."""
        router = self._router
        prefills, decodes = (router.usable(role, fingerprint) for role in ("prefill", "decode"))
        members = prefills + decodes + router.usable("kvstore")
        if pinned := self.pinned:
            prefills, decodes = ([m for m in some if m.id in pinned] or some for some in (prefills, decodes))
        return [] if self._route == "local" else prefills, router.nearest(decodes), members

    def _may_be_local(self, members: Sequence[Member]) -> bool:
        if self._route:
            return self._route != "split"
        return len({member.site for member in members if member.role != "kvstore"}) > 1

    def _has_options(
        self, prefills: Sequence[Member], decodes: Sequence[Member], members: Sequence[Member]
    ) -> bool:
        if self._round_robin or not (prefills or decodes):
            return False
        return max(len(prefills), len(decodes), len({member.zone for member in members})) > 1 or bool(
            prefills and decodes and self._may_be_local(members)
        )
