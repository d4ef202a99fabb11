"""Tracks the models and revisions that a gateway serves: its default model, and any with workers."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Coroutine
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import grpc

from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.hub.bundle import bundle_digest, read_bundle, without_options
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.traffic_split import TrafficSplit
from daybreak_core.settings import DEFAULT_REVISION, Settings
from gateway.api_servers.client import CoordinatorClient
from gateway.api_servers.records import RecordTables
from gateway.errors import NotFoundError, UnavailableError, quoted
from gateway.observability.metrics import GatewayMetrics
from gateway.revisions.bundles import fetch_bundle, open_bundle
from gateway.revisions.chart_revisions import ChartRevisions
from gateway.revisions.config_map import ConfigMap
from gateway.revisions.revision import Revision
from gateway.routing.router import WORKER_WAIT_SECONDS, no_worker_error

logger = logging.getLogger(__name__)

REFRESH_SECONDS = 1.0
# How long a conversation waits for its revision's files, before it goes to the stable one.
LOADING_SECONDS = 15.0
# Files that could not be used are tried again, since the cause may be this host's, such as a full disk.
RETRY_SECONDS = 30.0


@dataclass
class _Entry:
    """Holds one model revision's workers and loading state, until a while after its last worker has gone."""

    revision: Revision | None = None
    workers: list[Member] = field(default_factory=list)
    # The digests of the bundles that `revision` was loaded from, or that failed to load with `load_error`.
    bundles: set[str] = field(default_factory=set)
    load_error: str = ""
    retry_at: float = 0
    opening: asyncio.Task[None] | None = None
    expires_at: float = 0


class Catalog:
    """Finds the `Revision` for a model's name, loading and dropping revisions as workers come and go."""

    def __init__(
        self,
        settings: Settings,
        model: Model,
        node: Node,
        metrics: GatewayMetrics,
        coordinator: CoordinatorClient | None,
    ) -> None:
        self._settings, self._node, self._metrics = settings, node, metrics
        records = coordinator.records if coordinator else RecordTables()
        self._new_revision = partial(
            Revision, node=node, metrics=metrics, coordinator=coordinator, records=records
        )
        name = settings.revision_name or DEFAULT_REVISION
        self._own = own = self._new_revision(settings, model, name)
        # The revisions that the Helm chart lists, if the gateway runs under the chart.
        self.chart = ChartRevisions(ConfigMap(folder)) if (folder := settings.promotions_config_map) else None
        # For each new model that the mounted volume does not list yet: the API server's revision list.
        self._chart_reads: dict[str, asyncio.Task[dict[str, list[str]]]] = {}
        bundle = read_bundle(settings, model)
        self._own_bundles = {bundle_digest(bundle), bundle_digest(without_options(bundle))}
        # By model and revision.
        self._entries = {(model.name, own.name): _Entry(own, bundles=set(self._own_bundles))}
        # The task of each revision's router, which runs while an entry or a request has the revision.
        self._routing: dict[Revision, asyncio.Task[None]] = {}
        self._tasks = asyncio.TaskGroup()
        # Set, and replaced, whenever what can be served may have changed.
        self.changed = asyncio.Event()
        # Whether some model could be served at any time so far. Requests then wait for lost workers.
        self.has_been_ready = False

    async def run(self) -> None:
        """Keep the served models and revisions up to date as workers join and leave. Runs until cancelled."""
        try:
            async with self._tasks:
                while True:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(REFRESH_SECONDS if self._refresh() else None):
                            await self._node.members.changed()
        finally:
            for revision in self._routing:
                await revision.inputs.grammars.close()

    def revisions(self) -> list[Revision]:
        """Return every loaded revision of every model."""
        return [entry.revision for entry in self._entries.values() if entry.revision]

    def find(self, model: str, name: str) -> Revision | None:
        """Return revision `name` of the model if it is loaded, and otherwise None. This never waits."""
        entry = self._entries.get((model, name))
        return entry.revision if entry else None

    def names(self, model: str) -> list[str]:
        """Return the sorted names of the model's revisions that have workers."""
        return sorted(name for (of, name), entry in self._entries.items() if of == model and entry.workers)

    def models(self) -> list[Revision]:
        """Return the stable (default) revision of each served model, the gateway's default model first.

        The default model is always listed: if its stable revision is not loaded, the revision that the
        gateway started with stands in. Another model is listed while it has workers and its stable revision
        is loaded.
        """
        own = self._own.model.name
        others = {model for (model, _), entry in self._entries.items() if entry.workers} - {own}
        found = (self.find(model, self.traffic_split(model).stable) for model in sorted(others))
        return [self.find(own, self.traffic_split(own).stable) or self._own, *filter(None, found)]

    def model_names(self) -> list[str]:
        return [revision.model.name for revision in self.models()]

    def model_named(self, name: str | None) -> str:
        """Return the name of the model that a request asks for. Raises NotFoundError if it is not served.

        No name means the gateway's default model, so that adding a model breaks no client. A model whose
        workers are starting or have just vanished is accepted too.
        """
        name = name or self._own.model.name
        if any(model == name for model, _ in self._entries):
            return name
        raise NotFoundError(
            f"The model {quoted(name)} is not served here. The models are: {', '.join(self.model_names())}.",
            param="model",
            code="model_not_found",
        )

    def traffic_split(self, model: str) -> TrafficSplit:
        """Return how the model's traffic is divided between its stable revision and any canary.

        If no service has announced that yet, all traffic goes to a revision that this gateway picks from its
        settings, the Helm chart's list, or the workers present.
        """
        if split := self._node.members.splits.by_model.get(model):
            return split
        if model == self._own.model.name and self._settings.revision_name:
            return TrafficSplit(model, self._settings.revision_name)
        if self.chart and (listed := self.chart.mounted().get(model)):
            return TrafficSplit(model, listed[0])
        if (read := self._chart_reads.get(model)) and read.done() and (listed := read.result().get(model)):
            return TrafficSplit(model, listed[0])
        names = self.names(model)
        return TrafficSplit(model, names[0] if names and DEFAULT_REVISION not in names else DEFAULT_REVISION)

    async def stable(self, model: str | None) -> Revision:
        """Return the revision that gets a model's traffic by default, waiting until it is loaded.

        If `model` is None, the gateway's default model is used. Raises NotFoundError for an unknown model,
        and UnavailableError if the revision cannot be loaded in time.
        """
        model = self.model_named(model)
        return await self.open(model, self.traffic_split(model).stable)

    async def resolve(self, model: str | None, name: str) -> Revision:
        """Return the revision (a deployed version of `model`) called `name`, waiting until it is loaded.

        An empty `name` selects the stable revision, which gets the model's traffic by default. If `model` is
        None, the gateway's default model is used. Raises NotFoundError for an unknown model or revision, and
        UnavailableError if the revision cannot be loaded in time.
        """
        if not name:
            return await self.stable(model)
        model = self.model_named(model)
        stable, names = self.traffic_split(model).stable, self.names(model)
        if name != stable and name not in names:
            raise NotFoundError(
                f"{model} has no revision {quoted(name)}. It has: {', '.join(names) or stable}.",
                code="revision_not_found",
            )
        return await self.open(model, name)

    async def open(self, model: str, name: str) -> Revision:
        """Return revision `name` of the model, waiting up to WORKER_WAIT_SECONDS for it to be loaded.

        A revision is loaded once the gateway has its tokenizer and configuration, so the result may have no
        ready worker. Raises UnavailableError, and counts that in the metrics, if the wait times out, if the
        revision's files cannot be used, or at once if the catalog does not know the revision.
        """
        if (entry := self._entries.get((model, name))) and entry.revision and not entry.load_error:
            return entry.revision  # Nearly always, so it is worth sparing the timer.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WORKER_WAIT_SECONDS):
                while (entry := self._entries.get((model, name))) and not entry.load_error:
                    if entry.revision:
                        return entry.revision
                    await self.changed.wait()
        if entry and entry.load_error:
            error = UnavailableError(
                f"Revision {name} of {model} cannot be served. {entry.load_error}", "no_worker"
            )
        else:
            error = no_worker_error(self._node, "decode", model, name)
        self._metrics.record_unserved(model, name, error)
        raise error

    async def wait_until_loaded(self, split: TrafficSplit) -> None:
        """Wait up to LOADING_SECONDS for the revisions that `split` names, if they are still being loaded.

        This returns normally even if they are not loaded by then. It matters in a gateway that has just
        started during a rollout.
        """
        entries = (self._entries.get((split.model, name)) for name in (split.stable, split.other))
        if openings := [entry.opening for entry in entries if entry and entry.opening and not entry.revision]:
            await asyncio.wait(openings, timeout=LOADING_SECONDS)

    def missing_roles(self) -> list[str]:
        """Return [] if any model can be served, and otherwise the worker roles that the default model lacks.

        An empty list means that the gateway is ready. One working model is enough, since that model's clients
        still need the gateway.
        """
        own, *others = self.models()
        is_stable = own is self.find(own.model.name, self.traffic_split(own.model.name).stable)
        missing: list[str] = [*own.router.missing_roles()] if is_stable else ["decode"]
        return [] if any(revision.is_ready for revision in others) else missing

    def describe(self) -> list[dict[str, Any]]:
        """Return the `models` list of `daybreak status --json`."""

        def describe(split: TrafficSplit) -> dict[str, Any]:
            states = dict.fromkeys(self.names(split.model), "idle") | {split.stable: "stable"}
            if split.phase != "steady":
                states[split.other] = "canary" if split.phase == "canary" else "retiring"
            stable = self.find(split.model, split.stable)
            shares = {"stable": 1 - split.share, "canary": split.share}
            return {
                "name": split.model,
                "revision": split.stable,
                "revisions": [
                    {"name": name, "state": state, "share": shares.get(state, 0)}
                    for name, state in sorted(states.items())
                ],
                "last_rollout": split.outcome or None,
                "missing_roles": stable.router.missing_roles() if stable else ["decode"],
                "mismatched_workers": sorted(
                    worker
                    for name in states
                    if (revision := self.find(split.model, name))
                    for worker in revision.router.mismatched
                ),
            }

        return [
            describe(self.traffic_split(model))
            for model in dict.fromkeys(model for model, _ in self._entries)
        ]

    def _refresh(self) -> bool:
        """Load and drop revisions to match the workers that are alive now.

        This also proposes a stable revision for each new model, starts and stops routers, and wakes the tasks
        that wait on `changed`. Returns True if something is still loading, retrying or expiring, so that this
        must run again soon even if no worker changes.
        """
        members, now = self._node.members, time.monotonic()
        workers: dict[tuple[str, str], list[Member]] = defaultdict(list)
        for member in members.all():
            if member.model and member.revision and members.reaches(member):
                workers[member.model, member.revision].append(member)
                self._entries.setdefault((member.model, member.revision), _Entry())
        is_pending = False
        for key, entry in list(self._entries.items()):
            before, entry.workers = entry.workers, workers[key]
            if before and not entry.workers:  # Workers that died, unlike drained ones, may be restarted.
                is_lost = any(worker.state != "draining" for worker in before)
                entry.expires_at = now + is_lost * WORKER_WAIT_SECONDS
            if entry.workers:
                self._load_if_changed(entry)
                is_pending |= bool(entry.load_error or entry.opening)
            elif not self._is_permanent(*key):
                is_pending = True
                if now >= entry.expires_at and not entry.opening:
                    del self._entries[key]
        is_pending |= self._propose_splits()
        is_pending |= self._run_routers()
        self._announce()
        return is_pending

    def _is_permanent(self, model: str, name: str) -> bool:
        """Return whether the revision is kept even without workers.

        That holds for the revision that the gateway started with, and for its default model's stable
        revision.
        """
        return model == self._own.model.name and name in (self._own.name, self.traffic_split(model).stable)

    def _load_if_changed(self, entry: _Entry) -> None:
        """Start loading the revision's tokenizer and configuration from a decode worker, if that is needed.

        It is needed if the revision is new, if a failed load is due for a retry or has other files to try, or
        if the ready decode workers all have other files than the loaded ones. Nothing starts while a load is
        running, or while no decode worker is ready.
        """
        if entry.load_error and time.monotonic() >= entry.retry_at:
            entry.bundles = set()
        candidates = [m for m in entry.workers if m.role == "decode" and m.state == "ready" and m.bundle]
        untried = [worker for worker in candidates if worker.bundle not in entry.bundles]
        if untried and not entry.opening and (entry.load_error or untried == candidates):
            entry.opening = self._start(self._open(entry, untried))

    def _propose_splits(self) -> bool:
        """Announce a stable revision for each model that has none yet, once that revision has a ready worker.

        The revision is the one that `traffic_split` picks. Revisions that join later do not displace it.
        Returns True if some model is still waiting for the Kubernetes API server to list the Helm chart's
        revisions.
        """
        members = self._node.members
        new = {model for model, _ in self._entries} - members.splits.by_model.keys()
        if self.chart:
            unlisted = new - {self._own.model.name}
            if unlisted:  # This runs at each change of the members, and most add no model.
                unlisted -= self.chart.mounted().keys()
            self._chart_reads = {
                model: self._chart_reads.get(model) or self._tasks.create_task(self.chart.fetch())
                for model in unlisted
            }
        waiting = {model for model, read in self._chart_reads.items() if not read.done()}
        for model in new - waiting:
            split = self.traffic_split(model)
            if any(worker.serves(model, split.stable) for worker in members.ready("decode")):
                members.propose(split.changed())
        return bool(waiting)

    def _run_routers(self) -> bool:
        """Start a router task for each loaded revision, and stop those of dropped revisions that are idle.

        Returns True if a dropped revision still has open requests, so that its router must be stopped later.
        """
        current = self.revisions()
        for revision in current:
            if revision not in self._routing:
                revision.router.on_change = self._announce
                revision.router.refresh()
                self._routing[revision] = self._start(revision.router.run())
        for revision in list(self._routing):
            revision.router.is_stable = revision.name == self.traffic_split(revision.model.name).stable
            if revision not in current and not revision.open_requests:
                self._routing.pop(revision).cancel()
                self._start(revision.inputs.grammars.close())
        return len(self._routing) > len(current)

    async def _open(self, entry: _Entry, candidates: list[Member]) -> None:
        """Set `entry.revision` from the first worker in `candidates` whose tokenizer and configuration load.

        If the downloaded files are all unusable, this clears `entry.revision` and records the error, with a
        time to retry. If nothing could be downloaded, the entry keeps its revision. In every case the catalog
        is then refreshed.
        """
        errors: dict[str, str] = {}
        for worker in (each for each in candidates if each.bundle not in errors):
            try:
                entry.revision = await self._load(worker)
            except grpc.aio.AioRpcError as error:
                logger.warning("Cannot fetch the files of %s: %s.", worker.id, error.details())
            except Exception as error:  # Whatever one model's files do, the others are still served.
                errors[worker.bundle] = f"The files of {worker.id} cannot be used: {error}"
                logger.error("%s", errors[worker.bundle], exc_info=not isinstance(error, SetupError))
            else:
                entry.load_error, entry.bundles = "", {worker.bundle}
                break
        else:
            if errors:
                entry.bundles = {*errors, *(entry.bundles if entry.load_error else ())}
                entry.revision, entry.load_error = None, next(iter(errors.values()))
                entry.retry_at = time.monotonic() + RETRY_SECONDS
            else:
                await asyncio.sleep(REFRESH_SECONDS)
        entry.opening = None
        self._refresh()

    async def _load(self, worker: Member) -> Revision:
        """Download the tokenizer and configuration of a worker's model, and return a Revision for them.

        For the revision that the gateway started with, the existing Revision is returned instead, unless the
        worker's bundle differs from the gateway's and carries options of its own, such as a chat template.
        """
        own, settings = self._own, self._settings
        bundle = await fetch_bundle(self._node, worker)
        if worker.serves(own.model.name, own.name) and (
            worker.bundle in self._own_bundles or bundle == without_options(bundle)
        ):
            return own  # The operator gave this gateway its own files for it.
        if worker.model != own.model.name:
            blank: Any = dict.fromkeys(
                ("chat_template", "tool_call_parser", "reasoning_parser", "max_model_len")
            )
            settings = replace(settings, **blank)
        revision = await asyncio.to_thread(open_bundle, bundle, worker, settings, self._new_revision)
        same_model = [revision, *(each for each in self.revisions() if each.model.name == worker.model)]
        await asyncio.to_thread(lambda: [each.inputs.tokenizer_fingerprint for each in same_model])
        logger.info("Read %s from %s.", revision, worker.id)
        return revision

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        return self._tasks.create_task(work)

    def _announce(self) -> None:
        """Update `has_been_ready`, and wake the tasks that wait on `changed`."""
        self.has_been_ready = self.has_been_ready or not self.missing_roles()
        self.changed.set()
        self.changed = asyncio.Event()
