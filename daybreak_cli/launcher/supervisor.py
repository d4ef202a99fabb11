"""Runs the services on one host, each in its own process, and restarts any that dies after start-up."""

import asyncio
import contextlib
import logging
import secrets
import shlex
import time
from dataclasses import replace
from typing import Any

from daybreak_cli.http import fetch_status
from daybreak_cli.launcher.private_redis import PrivateRedis
from daybreak_cli.launcher.process import ServiceProcess
from daybreak_cli.launcher.service import on_stop_signal
from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.host.generated_secrets import api_key_path, needs_generated_key
from daybreak_core.mesh.addresses import WILDCARDS, join_address
from daybreak_core.settings import DEFAULT_REVISION, Role, Settings

logger = logging.getLogger(__name__)

# Workers started with --join exit once the gateway has been unreachable for this long.
ORPHAN_SECONDS = 30.0
# The private Redis is restarted after it has left this many pings in a row unanswered.
MAX_MISSED_PINGS = 5


def launch(settings: Settings, model: Model) -> None:
    """Start the services for a model that is already downloaded, and supervise them until a stop signal.

    A private Redis is started too, unless `settings` names one. With --join, no gateway is started. Raises
    SetupError if a service exits during start-up, or if the joined gateway stops answering.
    """
    roles: list[Role] = [] if settings.join else ["gateway"]
    if model.architecture.image_token_id is not None:
        roles.append("vision")
    roles += ["prefill"] * settings.prefill_workers
    roles += ["decode"] * settings.decode
    if settings.kv_dir:
        roles.append("kvstore")
    if (settings.api_keys_file or needs_generated_key(settings)) and not settings.join:
        settings = replace(settings, launcher_key=secrets.token_hex())
    with contextlib.ExitStack() as stack:
        redis = None
        if settings.redis is None:
            redis = stack.enter_context(PrivateRedis())
            settings = replace(
                settings, redis=redis.url, mesh_token=settings.mesh_token or secrets.token_hex()
            )
        asyncio.run(Launcher(settings, roles, redis).run())


class Launcher:
    """Starts and restarts the child processes of `daybreak serve`: the services, and any private Redis.

    `roles` has an entry for each service process. `redis` is a private Redis that is already running, or None
    if the services use an external one. The ready message is printed once all the services are ready.
    """

    def __init__(self, settings: Settings, roles: list[Role], redis: PrivateRedis | None) -> None:
        self._settings = settings
        self._children = [ServiceProcess(settings, role) for role in roles]
        self._redis = redis
        self._was_ready = False
        self._answered_at = time.monotonic()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self._url = f"{'https' if settings.ssl_certfile else 'http'}://{join_address(host, settings.port)}"
        self._url = settings.join or self._url
        self._grpc_address = join_address(host, settings.grpc_port)

    async def run(self) -> None:
        """Start the services, and keep them running until SIGINT, SIGTERM or SIGHUP.

        Raises SetupError if a service exits during start-up, before all the services have become ready. With
        --join, it is also raised once the joined gateway has not answered for `ORPHAN_SECONDS`.
        """
        stop = asyncio.Event()
        on_stop_signal(stop.set)
        jobs = [stop.wait(), self._watch(), *map(self._supervise, self._children)]
        if self._redis:
            jobs.append(self._supervise_redis(self._redis))
        tasks = [asyncio.create_task(job) for job in jobs]
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if not stop.is_set():
            ended.pop().result()

    async def _supervise(self, child: ServiceProcess) -> None:
        """Run one service, and restart it with exponential backoff whenever it exits.

        A worker that exits cleanly is not restarted if its model revision no longer gets traffic. An exit
        during start-up raises SetupError.
        """
        while True:
            reason = await child.run_once()
            if not self._was_ready:
                raise SetupError(reason)
            if child.exited_cleanly and await asyncio.to_thread(self._is_replaced, child):
                logger.info("%s Its revision is no longer in use, so it is not restarted.", reason)
                await asyncio.Event().wait()
            await child.wait_to_restart(reason)

    async def _watch(self) -> None:
        """Poll the gateway until all services are ready, print the ready message, and run until cancelled.

        With --join, keep polling, and raise SetupError once the joined gateway has stopped answering.
        """
        while not self._is_ready(status := await asyncio.to_thread(self._status)):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self._was_ready = True
        if self._settings.join:
            self._announce_joined(status)
        else:
            self._announce()
        while self._settings.join:
            await asyncio.sleep(1)
            await asyncio.to_thread(self._status)
        await asyncio.Event().wait()

    async def _supervise_redis(self, redis: PrivateRedis) -> None:
        """Restart the private Redis whenever it dies or freezes."""
        missed_pings = 0
        while True:
            await asyncio.sleep(1)
            missed_pings = 0 if await asyncio.to_thread(redis.answers) else missed_pings + 1
            if not redis.running or missed_pings >= MAX_MISSED_PINGS:
                logger.warning(
                    "The private Redis %s. Restarting it.", "is frozen" if redis.running else "ended"
                )
                missed_pings = 0
                try:
                    redis.start()
                except SetupError as error:  # The services go on without it.
                    logger.warning("%s", error)

    def _status(self) -> dict[str, Any]:
        """Return the gateway's `/admin/status`, or an empty status if the call fails or is rejected.

        With --join, raise SetupError once the gateway has not answered for `ORPHAN_SECONDS`.
        """
        settings = self._settings
        try:
            # Our own gateway's certificate is for the name that clients use, so it is not verified.
            status = fetch_status(
                self._url, settings.launcher_key or settings.api_key, 3, bool(settings.join)
            )
        except SetupError as error:
            if settings.join and time.monotonic() - self._answered_at > ORPHAN_SECONDS:
                raise SetupError(
                    f"The mesh at {self._url} has ended, so its workers here end too."
                ) from error
            return {"services": [], "models": []}
        self._answered_at = time.monotonic()
        return status

    def _revision_state(self, status: dict[str, Any]) -> str | None:
        """Return the rollout state, such as "stable" or "idle", of the revision that this launcher serves.

        `status` is the gateway's `/admin/status`. The result is None if the model is not listed there, and
        "idle" if the model is listed without this revision.
        """
        model, name = self._settings.served_model_name, self._settings.revision_name or DEFAULT_REVISION
        for revisions in (each["revisions"] for each in status["models"] if each["name"] == model):
            return next((str(each["state"]) for each in revisions if each["name"] == name), "idle")
        return None

    def _is_replaced(self, child: ServiceProcess) -> bool:
        """Return whether `child` is a worker whose model revision is idle, retiring or no longer listed.

        This asks the gateway, and the result is False if the gateway does not answer or does not list the
        model.
        """
        is_worker = child.role not in ("gateway", "kvstore")
        return is_worker and self._revision_state(self._status()) in ("idle", "retiring")

    def _is_ready(self, status: dict[str, Any]) -> bool:
        """Return whether the gateway's `status` lists every child process as ready, and thus as reachable."""
        ready = {service["pid"] for service in status["services"] if service["state"] == "ready"}
        # A worker's data-parallel replicas share its process, and all of them must be ready.
        ready -= {service["pid"] for service in status["services"] if service["state"] == "starting"}
        return all(child.pid in ready for child in self._children)

    def _announce(self) -> None:
        url = "" if self._url == "http://127.0.0.1:8000" else f" --url {self._url}"
        reach = " on every address of this host" if self._settings.host in WILDCARDS else ""
        key = f"  The API key is in {api_key_path()}\n" if needs_generated_key(self._settings) else ""
        print(
            f"Daybreak is ready, serving {self._settings.served_model_name}{reach}\n"
            f"  REST  {self._url}/v1\n"
            f"  gRPC  {self._grpc_address}\n{key}"
            f"Try `daybreak chat{url}` or `daybreak status{url}`. Ctrl-C stops it.",
            flush=True,
        )

    def _announce_joined(self, status: dict[str, Any]) -> None:
        model, name = self._settings.served_model_name, self._settings.revision_name or DEFAULT_REVISION
        print(f"Revision {name} of {model} has joined {self._url}. Ctrl-C stops its workers.", flush=True)
        if self._revision_state(status) != "stable":
            command = shlex.join(["daybreak", "rollout", name, "--model", str(model), "--url", self._url])
            print(f"It gets no traffic until `{command}`.", flush=True)
        elif self._settings.revision_name and model != (own := status["models"][0]["name"]):
            print(f"It is another model than {own}, as --served-model-name differs.", flush=True)
