"""Picks the workers for a prompt, from the prefix cache index, the cost model and the `--route` setting."""

import asyncio
import copy
from collections.abc import Sequence

import numpy as np

from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from gateway.requests.prompts import Prompt
from gateway.routing.costs import CostModel, RoutePlan, RouteQuery
from gateway.routing.router import Router
from kvstore.keys import BLOCK_TOKENS, ImageSpan, KeyChain
from kvstore.lookup import IndexLookup, PrefixHits

# Longer prompts are hashed off the event loop.
INLINE_TOKENS = 8192


class Planner:
    """Makes the `RoutePlan` for each attempt on one revision's workers."""

    def __init__(self, settings: Settings, node: Node, router: Router) -> None:
        self._route, self._round_robin = settings.route, settings.round_robin
        self._router = router
        self._lookup = IndexLookup(node)
        self._pinned: frozenset[str] = frozenset()

    def pinned_to(self, workers: frozenset[str]) -> "Planner":
        """Return a planner that uses the workers with these ids while they are usable.

        Its route is "split" if a prefill worker is among them, and otherwise "local".
        """
        planner = copy.copy(self)
        planner._pinned = workers
        planner._route = "split" if any(m.id in workers for m in self._router.usable("prefill")) else "local"
        return planner

    async def look_up(self, tenant: str, prompt: Prompt, fingerprint: str | None) -> PrefixHits:
        """Return how much of the prompt each worker and the KV store have cached.

        The result is empty, and Redis is not asked, if it could not change the plan.
        """
        prefills, decodes, members = self._candidates(fingerprint)
        if len(prompt.token_ids) <= BLOCK_TOKENS or not self._has_options(prefills, decodes, members):
            return PrefixHits()
        worker = (decodes or prefills)[0]

        def keys() -> list[bytes]:
            spans = (ImageSpan(image.digest, image.offset, image.length) for image in prompt.images)
            chain = KeyChain(bytes.fromhex(worker.fingerprint), tenant, spans, prompt.message.cache_salt)
            chain.extend(np.array(prompt.token_ids, np.int32)[:-1])  # The last token is always computed.
            return chain.keys

        chain = await asyncio.to_thread(keys) if len(prompt.token_ids) > INLINE_TOKENS else keys()
        return await self._lookup.prefixes(
            chain, members, with_state_checkpoint=worker.state_checkpoint_bytes > 0
        )

    def plan(self, query: RouteQuery, fingerprint: str | None) -> RoutePlan | None:
        """Return the workers for a query, or None if it needs a decode worker and none is usable."""
        router = self._router
        prefills, decodes, members = self._candidates(fingerprint)
        if query.excluded or (query.route == "local" and decodes):
            prefills = [m for m in prefills if m.id not in query.excluded and query.route != "local"]
            decodes = [m for m in decodes if m.id not in query.excluded] or decodes
        if not decodes and not (query.is_prompt_only and prefills):
            return None
        if self._has_options(prefills, decodes, members):
            costs = CostModel(query, members, router.loads.of, router.links.between)
            return costs.plan(prefills, decodes, may_be_local=not query.route and self._may_be_local(members))
        prefill, decode = (  # The least recently used of each role, which is usually the only one.
            min(some, key=lambda member: router.loads.of[member.id].last_turn, default=None)
            for some in (prefills, decodes)
        )
        return RoutePlan(prefill, None if query.is_prompt_only and prefill else decode)

    def _candidates(self, fingerprint: str | None) -> tuple[list[Member], list[Member], list[Member]]:
        """Return the workers that may prefill, those that may decode, and all that may hold blocks."""
        router = self._router
        prefills, decodes = (router.usable(role, fingerprint) for role in ("prefill", "decode"))
        members = prefills + decodes + router.usable("kvstore")
        if pinned := self._pinned:
            prefills, decodes = ([m for m in some if m.id in pinned] or some for some in (prefills, decodes))
        return [] if self._route == "local" else prefills, router.nearest(decodes), members

    def _may_be_local(self, members: Sequence[Member]) -> bool:
        """Return whether a decode worker may compute the prompt. By default, only in a multi-host mesh."""
        if self._route:
            return self._route != "split"
        return len({member.site for member in members if member.role != "kvstore"}) > 1

    def _has_options(
        self, prefills: Sequence[Member], decodes: Sequence[Member], members: Sequence[Member]
    ) -> bool:
        """Return whether the cost model has anything to choose. With `--round-robin` it never has."""
        if self._round_robin or not (prefills or decodes):
            return False
        return max(len(prefills), len(decodes), len({member.zone for member in members})) > 1 or bool(
            prefills and decodes and self._may_be_local(members)
        )
