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
# By default, a shorter prompt is not split. It adds little to a decode step, whose time is mostly that of
# reading the weights, while a split would cost a step on another worker and a KV transfer.
MIN_SPLIT_TOKENS = BLOCK_TOKENS


class Planner:
    """Picks the prefill and decode workers for each sequence, among the workers of one model revision."""

    def __init__(self, settings: Settings, node: Node, router: Router) -> None:
        self._route, self._round_robin = settings.route, settings.round_robin
        self._router = router
        self._lookup = IndexLookup(node)
        self._pinned: frozenset[str] = frozenset()

    def pinned_to(self, workers: frozenset[str]) -> "Planner":
        """Return a copy of this planner that prefers the workers whose ids are in `workers`.

        If a named prefill worker is usable (ready and responding) when this method is called, the copy uses
        disaggregated prefill. Otherwise it always has the decode worker compute the prompt.

        Each time that the copy needs a decode or prefill worker, it picks among the named workers of that
        kind. If none of them is usable at that time, it picks among all usable workers of that kind.
        """
        planner = copy.copy(self)
        planner._pinned = workers
        planner._route = "split" if any(m.id in workers for m in self._router.usable("prefill")) else "local"
        return planner

    async def look_up(self, tenant: str, prompt: Prompt, fingerprint: str | None) -> PrefixHits:
        """Return how much of the prompt each worker and the KV store have cached.

        If the prompt is at most one block long, or there is no choice of workers for the answer to affect,
        Redis is not asked and the result is empty. `fingerprint` limits the look-up to workers with those
        weights and settings, and None means the ones that new requests go to.
        """
        if len(prompt.token_ids) <= BLOCK_TOKENS:
            return PrefixHits()
        prefills, decodes, members = self._candidates(fingerprint)
        if not self._has_options(prefills, decodes, members):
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
        """Pick the workers for a sequence. Return None if it needs a decode worker and none is usable.

        `CostModel` decides if there are several options. With `--round-robin`, the least recently used worker
        of each role is picked instead. Decode workers in `query.excluded` are used if there are no others.

        `fingerprint` limits the pick to workers with those weights and settings, and None means the ones that
        new requests go to.
        """
        router = self._router
        prefills, decodes, members = self._candidates(fingerprint)
        is_local = query.route == "local" or bool(decodes and self._is_too_short_to_split(query, members))
        if query.excluded or (is_local and decodes):
            prefills = [] if is_local else [m for m in prefills if m.id not in query.excluded]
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
        """Return three lists: eligible prefill workers, eligible decode workers, and KV cache sources.

        Decode workers are those in the gateway's zone, if it has any. No prefill worker is eligible if the
        route is "local". The sources are all usable workers and KV store servers, since any of them may have
        a cached prefix.
        """
        router = self._router
        prefills, decodes = (router.usable(role, fingerprint) for role in ("prefill", "decode"))
        members = prefills + decodes + router.usable("kvstore")
        if pinned := self._pinned:
            prefills, decodes = ([m for m in some if m.id in pinned] or some for some in (prefills, decodes))
        return [] if self._route == "local" else prefills, router.nearest(decodes), members

    def _may_be_local(self, members: Sequence[Member]) -> bool:
        """Return whether a decode worker may compute a prompt itself although a prefill worker is usable.

        `--route` decides. Without that flag, it may only if the workers in `members` run on several hosts.
        """
        if self._route:
            return self._route != "split"
        return len({member.site for member in members if member.role != "kvstore"}) > 1

    def _is_too_short_to_split(self, query: RouteQuery, members: Sequence[Member]) -> bool:
        """Return whether a sequence that would be split by default should run on a decode worker alone.

        Where the route is `auto`, `CostModel` counts the fixed cost of a split instead.
        """
        is_chosen = self._route or self._round_robin or query.route
        has_transfer = not query.is_prompt_only
        return (
            query.tokens < MIN_SPLIT_TOKENS
            and has_transfer
            and not is_chosen
            and not self._may_be_local(members)
        )

    def _has_options(
        self, prefills: Sequence[Member], decodes: Sequence[Member], members: Sequence[Member]
    ) -> bool:
        """Return whether there is more than one way to route a sequence, so that costs are worth comparing.

        With `--round-robin`, this is always False.
        """
        if self._round_robin or not (prefills or decodes):
            return False
        return max(len(prefills), len(decodes), len({member.zone for member in members})) > 1 or bool(
            prefills and decodes and self._may_be_local(members)
        )
