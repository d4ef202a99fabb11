"""Remembers which revision a rollout made stable (a promotion), so that it survives a full restart.

While any service is alive, its registration in Redis carries the stable revision. In case all services
restart, each gateway also merges what it knows into every store in `promotion_stores`, where a model's latest
record wins. So a promotion is cancelled by a later record, and never by a deletion, which a stale copy would
undo.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from daybreak_core.mesh.node import Node
from daybreak_core.mesh.traffic_split import TrafficSplit
from daybreak_core.settings import DEFAULT_REVISION, Settings
from daybreak_core.tasks import is_cancelling
from gateway.revisions.chart_revisions import ChartRevisions
from gateway.revisions.promotion_stores import ConfigMapStore, FileStore, RedisStore, Store, StoreError

logger = logging.getLogger(__name__)

# How often each copy is checked, in case it is stale or its last write failed.
REWRITE_SECONDS = 10.0
MAX_PREDECESSORS = 16


class Promotion(BaseModel):
    """Records the stable revision of one model, as a rollout left it."""

    version: Literal[1] = 1
    split: TrafficSplit
    # The fingerprint of the stable revision's workers. Empty if the gateway had seen none of them.
    fingerprint: str
    # The gateway's --revision-name, if it had one. Outside the chart, starting with a different
    # --revision-name cancels the promotion: `is_forgotten` is set, and this field holds the new name.
    gateway_revision: str | None
    # The revisions that were stable before it, the latest first.
    predecessors: list[str] = []
    is_forgotten: bool = False
    # The time of the change, but after that of the record it replaced, whatever the hosts' clocks say.
    saved_at: float = 0

    def supersedes(self, other: Self) -> bool:
        """Return whether this record should replace `other`, another saved record of the same model.

        A record that a rollout made beats one of the revision that was first deployed. Otherwise the later
        `saved_at` wins. Before either rule, a record that is in force beats a cancelled one (`is_forgotten`)
        with the same `gateway_revision`.
        """
        if self.is_forgotten != other.is_forgotten and self.gateway_revision == other.gateway_revision:
            # A host that was down took this --revision-name for a new one, and cancelled its own old record.
            # The other record's promotion was made with the same flag, so that promotion stands.
            return other.is_forgotten
        return (bool(self.split.rollout), self.saved_at) > (bool(other.split.rollout), other.saved_at)


class Promotions:
    """Saves each model's stable revision when a rollout changes it, and restores it at the next start."""

    def __init__(self, settings: Settings, node: Node, own_model: str, chart: ChartRevisions | None) -> None:
        self._members = node.members
        self._own_model, self._gateway_revision = own_model, settings.revision_name
        self._has_own_workers = settings.role is None
        self._chart = chart
        self._stores: list[Store] = [FileStore(settings), RedisStore(node)]
        if chart and chart.config_map.has_token:
            self._stores.append(ConfigMapStore(chart.config_map))
        # Why each store that lacks the latest promotions could not be written.
        self._errors: dict[Store, str] = {}
        # Both by model: the latest promotions, and those of an earlier run that are not in force yet.
        self._saved: dict[str, Promotion] = {}
        self._pending: dict[str, Promotion] = {}
        # For each model, the earliest monotonic time at which `_replace_unlisted` may move traffic again.
        self._next_move_at: dict[str, float] = {}

    def is_save_failing(self) -> bool:
        """Return whether the last save of the stable revisions failed in the file, Redis or the ConfigMap."""
        return bool(self._errors)

    async def restore(self) -> None:
        """Load the stable revisions that earlier runs saved, and reinstate those that can take effect now.

        Call this before the gateway takes requests. A store that cannot be read is skipped. Outside the Helm
        chart, starting with another --revision-name than was saved cancels the default model's saved
        promotion.
        """
        lines: list[str] = []
        for store in self._stores:
            with contextlib.suppress(StoreError):
                lines += _lines(await store.read())
        latest, unreadable = _latest(lines)
        if unreadable:
            logger.warning("Ignoring a saved promotion that is damaged, or is from a newer release.")
        self._saved = {model: promotion for model, (promotion, _) in latest.items()}
        own = self._saved.get(self._own_model)
        # The chart passes its first entry's name, which says only whose files the gateway has.
        is_overridden = own and not self._chart and self._gateway_revision not in (None, own.gateway_revision)
        if own and is_overridden and not own.is_forgotten:
            # It is dated now, so that it also supersedes a later promotion in another host's file.
            changes = {"gateway_revision": self._gateway_revision, "saved_at": max(own.saved_at, time.time())}
            self._save(own.model_copy(update={"is_forgotten": True, **changes}))
        self._pending = {model: each for model, each in self._saved.items() if not each.is_forgotten}
        self._apply_pending()
        own_revision = self._gateway_revision or DEFAULT_REVISION
        if (own := self._pending.get(self._own_model)) and own.split.stable != own_revision:
            logger.warning(
                "Revision %s of %s was promoted in an earlier run, and takes over when its workers join. "
                "To forget that, start once with another --revision-name%s.",
                own.split.stable,
                self._own_model,
                "" if self._gateway_revision else f", such as `{DEFAULT_REVISION}`",
            )

    async def run(self) -> None:
        """Save each model's stable revision whenever it changes. Runs until cancelled.

        This also reinstates a stable revision of an earlier run once its workers join, and moves traffic off
        revisions that the Helm chart has removed.
        """
        async with asyncio.TaskGroup() as tasks:
            # A task for each job, so that a store which is away does not hold up the others.
            jobs: list[Callable[[], Awaitable[None]]] = [partial(self._update, each) for each in self._stores]
            if self._chart:
                jobs.append(partial(self._replace_unlisted, self._chart))
            wakeups = [asyncio.Event() for _ in jobs]
            for job, wakeup in zip(jobs, wakeups, strict=True):
                tasks.create_task(self._repeat(job, wakeup))
            before = None
            while True:
                self._apply_pending()
                self._record_changes()
                if before != (now := (dict(self._saved), self._served(), self._has_joined())):
                    before = now
                    for wakeup in wakeups:
                        wakeup.set()
                await self._members.changed()

    def _apply_pending(self) -> None:
        """Reinstate the stable revisions that an earlier run saved, unless a newer rollout has replaced them.

        A gateway started with --role does so at once, since workers start in any order and the old weights
        must not answer meanwhile. `daybreak serve MODEL` was told which weights to serve, so it serves them
        until workers with the saved revision's weights join. Workers that have the saved revision's name but
        other weights still need a rollout.
        """
        for model, promotion in list(self._pending.items()):
            saved, live = promotion.split, self._members.splits.by_model.get(model)
            if live and (
                not saved.rollout
                or live.rollout == saved.rollout
                or (live.rollout and live.changed_at > saved.changed_at)
            ):
                del self._pending[model]
            elif not self._has_own_workers or self._fingerprint(saved) == promotion.fingerprint:
                del self._pending[model]
                self._members.propose(
                    replace(saved, serial=max(saved.serial, live.serial + 1 if live else 0))
                )
                logger.info("Revision %s of %s is stable, as the last run left it.", saved.stable, model)

    async def _replace_unlisted(self, chart: ChartRevisions) -> None:
        """Move traffic off each stable revision that the Helm chart has removed, as after `helm rollback`.

        Traffic goes to the most recent earlier stable revision that the chart still lists, or else to the
        first one that it lists. A revision stays stable while it has a ready decode worker, since that worker
        may belong to another Helm release that uses the same Redis.
        """
        self._drop_predecessors(chart.newly_removed())
        if not (self._has_joined() and (unserved := self._unserved())):
            return
        replacements = await chart.replacements(unserved)
        # The list may be older than a change that came during the read.
        for split in replacements.keys() & self._unserved():
            # Two gateways with different lists would otherwise undo each other in a tight loop.
            if time.monotonic() < self._next_move_at.get(split.model, 0):
                continue
            self._next_move_at[split.model] = time.monotonic() + REWRITE_SECONDS
            names, known = replacements[split], self._saved.get(split.model)
            name = next((each for each in (known.predecessors if known else ()) if each in names), names[0])
            fresh = TrafficSplit(split.model, name, rollout=secrets.token_hex(8), serial=split.serial)
            self._members.propose(fresh.changed(outcome="rolled_back"))
            logger.warning(
                "The chart no longer runs revision %s of %s, so %s is stable.",
                split.stable,
                split.model,
                name,
            )

    def _drop_predecessors(self, removed: set[tuple[str, str]]) -> None:
        """Take the `removed` (model, revision) pairs off the lists of earlier revisions to roll back to.

        A removed revision's name may later be deployed again with other weights.
        """
        for model, name in removed:
            if (known := self._saved.get(model)) and name in known.predecessors:
                others = [each for each in known.predecessors if each != name]
                self._save(known.model_copy(update={"predecessors": others}))

    def _has_joined(self) -> bool:
        """Return whether this gateway has read the list of live services from Redis, and is on it."""
        return self._members.find(self._members.me.service_id) is not None

    def _served(self) -> set[tuple[str, str]]:
        """Return the (model, revision) pairs that have a ready decode worker in any zone."""
        return {
            (m.model, m.revision) for m in self._members.all() if (m.role, m.state) == ("decode", "ready")
        }

    def _unserved(self) -> set[TrafficSplit]:
        """Return the traffic split of each model whose stable revision has no ready decode worker."""
        served = self._served()
        return {
            each for each in self._members.splits.by_model.values() if (each.model, each.stable) not in served
        }

    def _record_changes(self) -> None:
        """Record each model's current stable revision in memory, to be written to the stores later.

        Models with a canary in progress are skipped. So are those that never had a rollout, except under the
        Helm chart.
        """
        for model, split in self._members.splits.by_model.items():
            known = self._saved.get(model)
            # The chart's first choice is saved too, or an entry put before it would serve after a restart.
            is_first_choice = self._chart and not (known and known.split.rollout)
            if split.phase == "canary" or not (split.rollout or is_first_choice):
                continue
            fingerprint, earlier = self._fingerprint(split), []
            if known:
                # A revision that the chart removed may come back with other weights, which need a rollout.
                last = () if split.outcome == "rolled_back" else (known.split.stable,)
                earlier = [name for name in (*last, *known.predecessors) if name != split.stable]
                if known.split.stable == split.stable:
                    fingerprint = fingerprint or known.fingerprint
            self._save(
                Promotion(
                    split=replace(split, phase="steady", other="", share=0),
                    fingerprint=fingerprint or "",
                    gateway_revision=self._gateway_revision,
                    predecessors=earlier[:MAX_PREDECESSORS],
                    saved_at=known.saved_at if known else 0,
                )
            )

    def _save(self, promotion: Promotion) -> None:
        """Keep a changed stable-revision record in memory, dated after the record that it replaces."""
        if promotion != self._saved.get(model := promotion.split.model):
            saved_at = max(promotion.split.changed_at, promotion.saved_at + 0.001)
            self._saved[model] = promotion.model_copy(update={"saved_at": saved_at})

    def _fingerprint(self, split: TrafficSplit) -> str | None:
        """Return the fingerprint (digest of weights and settings) of the stable revision's decode workers.

        If the ready workers differ, the first one's is used. The result is None if no such worker is ready.
        """
        workers = (each for each in self._members.ready("decode") if each.serves(split.model, split.stable))
        return next((worker.fingerprint for worker in workers), None)

    async def _update(self, store: Store) -> None:
        """Merge this gateway's records of the stable revisions into one store.

        The store keeps any newer records, and any lines that cannot be parsed. A failure is logged, not
        raised.
        """
        if not self._saved:
            return
        try:
            stored = _lines(await store.read())
            latest, unreadable = _latest(
                [*stored, *(each.model_dump_json() for each in self._saved.values())]
            )
            merged = [line for _, line in latest.values()] + unreadable
            if set(merged) != set(stored):
                await store.write("".join(f"{line}\n" for line in merged))
        except StoreError as error:
            if str(error) != self._errors.get(store):
                logger.error("Cannot save the stable revisions, and will keep trying, in %s", error)
            self._errors[store] = str(error)
        else:
            self._errors.pop(store, None)

    async def _repeat(self, job: Callable[[], Awaitable[None]], wakeup: asyncio.Event) -> None:
        """Run `job` now and whenever `wakeup` is set, until cancelled.

        Once there is any record to save, the job also runs every REWRITE_SECONDS.
        """
        while not is_cancelling():
            wakeup.clear()
            await job()
            if not is_cancelling():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(wakeup.wait(), REWRITE_SECONDS if self._saved else None)


def _lines(text: str) -> list[str]:
    """Return the non-empty lines of a text, split at newlines only.

    `splitlines` would also split at characters that JSON leaves unescaped.
    """
    return [line for line in text.split("\n") if line]


def _latest(lines: Iterable[str]) -> tuple[dict[str, tuple[Promotion, str]], list[str]]:
    """Parse saved stable-revision records, one in each line, and pick the latest record of each model.

    `Promotion.supersedes` decides which is the latest. Returns a dict from model name to (record, its line),
    and the list of lines that could not be parsed.
    """
    latest: dict[str, tuple[Promotion, str]] = {}
    unreadable = []
    for line in lines:
        try:
            promotion = Promotion.model_validate_json(line)
        except ValidationError:
            unreadable.append(line)
            continue
        if (model := promotion.split.model) not in latest or promotion.supersedes(latest[model][0]):
            latest[model] = promotion, line
    return latest, unreadable
