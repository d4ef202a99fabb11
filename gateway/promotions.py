"""Remembers which revision a rollout made stable, so that the promotion outlasts a restart of the mesh.

While any member lives, the members' own records carry the stable revision (`mesh.splits`). For a restart of
them all, each gateway keeps two copies: a signed one in Redis, for gateways that come back with a new
disk, and a private file, for a Redis that comes back empty. Under the Helm chart both can go at once, so
a third copy is in a ConfigMap.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, cast

from pydantic import BaseModel, ValidationError
from redis.exceptions import RedisError

from gateway.config_map import ConfigMapEntry, ConfigMapError
from mesh.node import Node
from mesh.redis_client import without_password
from mesh.settings import DEFAULT_REVISION, Settings
from mesh.splits import Split
from mesh.state import read_state, state_folder, write_state
from mesh.tasks import is_cancelling

logger = logging.getLogger(__name__)

# How often a copy is written again, in case its store has been emptied or the last write failed.
REWRITE_SECONDS = 10.0


class Promotion(BaseModel):
    """The stable revision of one model, as a rollout left it."""

    version: Literal[1] = 1
    split: Split
    # That of the stable revision's workers. Empty if the gateway had seen none of them.
    fingerprint: str
    # The gateway's --revision-name, if it had one. An operator who gives another has chosen anew.
    gateway_revision: str | None


class Promotions:
    """Saves each model's stable revision when a rollout changes it, and restores it at the next start."""

    def __init__(self, settings: Settings, node: Node, own_model: str) -> None:
        self._node, self._members = node, node.members
        self._own_model, self._gateway_revision = own_model, settings.revision_name
        self._has_own_workers = settings.role is None
        # A mesh with another token is another mesh, even at the same Redis. A private Redis gets a new URL
        # and token at each start, so its mesh has a name instead.
        shared = f"{without_password(settings.redis or '')} {settings.deployment}".encode()
        name = settings.mesh_name.encode() if settings.mesh_name else self._members.signed(shared)
        digest = hashlib.sha256(name).hexdigest()[:16]
        self._path = state_folder() / "promotions" / f"{digest}.jsonl"
        self._key = f"{node.key_prefix}promotions"
        folder = settings.promotions_config_map
        self._config_map = ConfigMapEntry(folder, "promotions.jsonl") if folder else None
        # What this gateway knows the ConfigMap to hold, and why its last write failed.
        self._config_map_text = self._config_map_error = ""
        # Both by model: the latest promotions, and those of an earlier run that are not in force yet.
        self._saved: dict[str, Promotion] = {}
        self._pending: dict[str, Promotion] = {}

    async def restore(self) -> None:
        """Load the promotions of earlier runs. Call it before the gateway takes requests."""
        lines: list[str | bytes] = []
        with contextlib.suppress(OSError):
            lines += read_state(self._path).splitlines()
        with contextlib.suppress(RedisError):
            records = await cast(Any, self._node.redis).hvals(self._key)
            lines += filter(None, map(self._members.verified_body, records))
        if self._config_map:
            self._config_map_text = self._config_map.read()
            lines += self._config_map_text.splitlines()
        for promotion in sorted(_parse(lines), key=lambda each: each.split.changed_at):
            self._saved[promotion.split.model] = promotion
        own = self._saved.get(self._own_model)
        if own and self._gateway_revision not in (None, own.gateway_revision):
            await self._forget(self._own_model)
        self._pending = dict(self._saved)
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
        """Apply pending promotions and save new ones, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            # A task for each store, so that one which is away does not hold up the other.
            news = {write: asyncio.Event() for write in (self._write_redis, self._write_config_map)}
            for write, has_news in news.items():
                tasks.create_task(self._keep_written(write, has_news))
            while True:
                self._apply_pending()
                if self._note_changes():
                    self._write_file()
                    for has_news in news.values():
                        has_news.set()
                await self._members.changed()

    async def _forget(self, model: str) -> None:
        """Delete a promotion, so that no later start brings it back. `run` then rewrites the ConfigMap."""
        del self._saved[model]
        self._write_file()
        with contextlib.suppress(RedisError):
            await cast(Any, self._node.redis).hdel(self._key, model)

    def _apply_pending(self) -> None:
        """Make the remembered revisions stable again.

        A gateway with --role does so at once, since workers start in any order and the old weights must not
        answer meanwhile. `daybreak serve MODEL` was told which weights to serve, and serves them until the
        promoted ones join it. Other weights under the promoted name still need a trial.
        """
        for model, promotion in list(self._pending.items()):
            saved, live = promotion.split, self._members.splits.of.get(model)
            if (
                live
                and live.rollout
                and (live.rollout == saved.rollout or live.changed_at > saved.changed_at)
            ):
                del self._pending[model]
            elif not self._has_own_workers or self._fingerprint(saved) == promotion.fingerprint:
                del self._pending[model]
                self._members.propose(
                    replace(saved, serial=max(saved.serial, live.serial + 1 if live else 0))
                )
                logger.info("Revision %s of %s is stable, as the last rollout left it.", saved.stable, model)

    def _note_changes(self) -> bool:
        """Update `_saved` from the mesh's splits, and return whether anything changed."""
        before = dict(self._saved)
        for model, split in self._members.splits.of.items():
            known = before.get(model)
            is_known = known is not None and known.split.stable == split.stable
            if split.rollout and split.phase != "trial":
                self._saved[model] = Promotion(
                    split=replace(split, phase="steady", other="", share=0),
                    fingerprint=self._fingerprint(split) or (known.fingerprint if known and is_known else ""),
                    gateway_revision=self._gateway_revision,
                )
        return self._saved != before

    def _fingerprint(self, split: Split) -> str | None:
        """Return the fingerprint of the stable revision's decode workers, or None if none is ready."""
        workers = (each for each in self._members.ready("decode") if each.serves(split.model, split.stable))
        return next((worker.fingerprint for worker in workers), None)

    def _as_lines(self) -> str:
        return "".join(f"{each.model_dump_json()}\n" for _, each in sorted(self._saved.items()))

    def _write_file(self) -> None:
        try:
            write_state(self._path, self._as_lines())
        except OSError as error:
            logger.error(
                "Cannot save the stable revisions in %s: %s. Set XDG_STATE_HOME to a writable folder.",
                self._path,
                error.strerror,
            )

    async def _write_redis(self) -> None:
        records = {
            model: self._members.signed(each.model_dump_json().encode())
            for model, each in self._saved.items()
        }
        if records:
            with contextlib.suppress(RedisError):
                await cast(Any, self._node.redis).hset(self._key, mapping=records)

    async def _write_config_map(self) -> None:
        """Write the ConfigMap if it is out of date, or if a replacement of the object has emptied it."""
        if self._config_map is None:
            return
        text = self._as_lines()
        if text == self._config_map_text and (not text or self._config_map.read()):
            return
        try:
            await self._config_map.write(text)
        except ConfigMapError as error:
            if str(error) != self._config_map_error:
                logger.error(
                    "Cannot save the stable revisions in the ConfigMap, and will keep trying: %s. Let "
                    "gateways reach the Kubernetes API server, and keep the chart's RoleBinding.",
                    error,
                )
            self._config_map_error = str(error)
        else:
            self._config_map_text, self._config_map_error = text, ""

    async def _keep_written(self, write: Callable[[], Awaitable[None]], has_news: asyncio.Event) -> None:
        """Call `write` now, at each change, and at intervals while there is something to save or delete."""
        while not is_cancelling():
            has_news.clear()
            await write()
            interval = REWRITE_SECONDS if self._saved or self._config_map_text else None
            if not is_cancelling():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(has_news.wait(), interval)


def _parse(lines: Iterable[str | bytes]) -> list[Promotion]:
    promotions = []
    for line in lines:
        try:
            promotions.append(Promotion.model_validate_json(line))
        except ValidationError:
            logger.warning("Ignoring a saved promotion that is damaged, or is from a newer release.")
    return promotions
