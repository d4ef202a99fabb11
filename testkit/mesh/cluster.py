"""Runs a mesh of real processes, any of which can be killed, frozen, cut off or drained."""

import asyncio
import contextlib
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import psutil

import daybreak
from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.launcher.private_redis import PrivateRedis
from daybreak_core.key_file import hash_key
from daybreak_core.mesh.addresses import spare_port
from daybreak_core.settings import Settings
from daybreak_core.settings.serialization import encode_settings
from testkit.mesh.processes import environment
from testkit.mesh.proxy import TcpProxy
from testkit.metrics import metric

ROOT = Path(__file__).parents[2]
STAGES = ("encode", "prefill", "kv-transfer", "decode")
# KEY is the admin's. OTHER_KEY belongs to another tenant, so the two share no cached state.
KEY, OTHER_KEY = "first-key", "second-key"


async def eventually(check, seconds=90):
    """Await `check` until it returns a true value, and return that value."""
    async with asyncio.timeout(seconds):
        while not (value := await check()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return value


@dataclass(eq=False)
class Service:
    """Holds one service's process, and the proxies that its connections pass through."""

    role: str
    settings: Settings
    process: subprocess.Popen
    to_redis: TcpProxy
    # Peers call the service through the first proxy, and a gateway's clients through the second.
    inbound: list[TcpProxy]

    def end(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        for proxy in (self.to_redis, *self.inbound):
            proxy.close()


class Cluster:
    """Runs a Redis and `roles[role]` services of each role, and injects faults into them."""

    def __init__(self, model, folder, roles, *, toy=False, step_seconds=0.004, **settings):
        self.folder, self._roles = folder, roles
        self._arguments = ("toy" if toy else "real", str(step_seconds), str(folder))
        keys = folder / "keys.toml"
        keys.write_text(f'version = 1\n[[keys]]\nsha256 = "{hash_key(OTHER_KEY.encode())}"\ntenant = "other"')
        settings.setdefault("async_scheduling", resolve({}, None, environment()).async_scheduling)
        self._settings = Settings(
            model=str(model), api_key=KEY, api_keys_file=keys, mesh_token="t", **settings
        )
        self.services = []
        self.redis = PrivateRedis()

    async def __aenter__(self):
        self._http = httpx.AsyncClient(headers={"authorization": f"Bearer {KEY}"}, trust_env=False)
        self.redis.start()
        try:
            await self.restore()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        for service in self.services:
            service.end()
        self.redis.stop()
        await self._http.aclose()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def of(self, role):
        return [service for service in self.services if service.role == role]

    def client(self, key=KEY, first=0):
        """Return a client for the gateways from index `first` on, which it tries in order."""
        addresses = [f"127.0.0.1:{gateway.inbound[1].port}" for gateway in self.of("gateway")[first:]]
        return daybreak.AsyncClient(addresses, api_key=key, timeout=120)

    async def status(self, gateway=None):
        port = (gateway or self.of("gateway")[0]).settings.port
        return (await self._http.get(f"http://127.0.0.1:{port}/admin/status")).json()["services"]

    async def metric(self, name):
        port = self.of("gateway")[0].settings.port
        return metric((await self._http.get(f"http://127.0.0.1:{port}/metrics")).text, name)

    async def total(self, counter):
        return sum(entry.get(counter, 0) for entry in await self.status())

    async def replace_the_dead(self):
        for service in [service for service in self.services if service.process.poll() is not None]:
            service.end()
            self.services.remove(service)
        for role, count in self._roles.items():
            self.services += [await self._start(role) for _ in range(count - len(self.of(role)))]

    async def restore(self):
        """Replace dead services, and wait until every gateway sees every service as ready."""
        await self.replace_the_dead()

        async def is_whole():
            assert all(service.process.poll() is None for service in self.services), self.log[-3000:]
            pids = {service.process.pid for service in self.services}
            with contextlib.suppress(httpx.TransportError):
                views = [await self.status(gateway) for gateway in self.of("gateway")]
                return all(pids <= {e["pid"] for e in view if e["state"] == "ready"} for view in views)

        await eventually(is_whole)

    async def wait_until_idle(self):
        async def is_idle():
            status = await self.status()
            return not any(e.get(name) for e in status for name in ("running", "waiting", "kv_blocks_held"))

        await eventually(is_idle, 30)

    def arm(self, stage, how=""):
        """Make the next service that reaches `stage` of a request stop there, so that `fault` can hit it."""
        (self.folder / stage).write_text(how)

    @contextlib.asynccontextmanager
    async def fault(self, target, kind):
        """Inject a fault once a request has reached the armed stage, and repair the mesh on exit."""
        async with asyncio.timeout(60):
            while not (tripped := next(self.folder.glob("tripped-*"), None)):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        if target == "redis":
            process, proxies = self._redis_process(), [service.to_redis for service in self.services]
        else:
            victim = await self._victim(target, int(tripped.name.rpartition("-")[2]))
            process, proxies = psutil.Process(victim.process.pid), [victim.to_redis, *victim.inbound]
        if kind == "cut":
            for proxy in proxies:
                proxy.cut()
        else:
            process.send_signal(
                {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}[kind]
            )
        tripped.unlink()
        try:
            yield
        finally:
            for proxy in proxies:
                proxy.mend()
            if kind == "freeze":
                process.resume()
        if target == "redis":
            if kind == "kill":
                self.redis.start()
        elif kind in ("kill", "drain"):
            assert await asyncio.to_thread(victim.process.wait, 30) == (
                0 if kind == "drain" else -signal.SIGKILL
            )
        await self.restore()

    async def _victim(self, role, pid):
        """Return the service of `role` that reached the armed stage, or else the busiest one.

        For gateways, return the first, which is the one that clients use.
        """
        if role == "gateway":
            return self.of(role)[0]
        load = {
            entry["pid"]: entry.get("running", 0) + entry.get("waiting", 0) for entry in await self.status()
        }
        return max(self.of(role), key=lambda s: (s.process.pid == pid, load.get(s.process.pid, 0)))

    def _redis_process(self):
        return psutil.Process(self.redis._process.pid)

    async def _start(self, role):
        login, _, redis_port = self.redis.url.rpartition(":")
        port, http_port, grpc_port = (spare_port("127.0.0.1", "--port") for _ in range(3))
        to_redis = await TcpProxy(int(redis_port)).open()
        inbound = [await TcpProxy(target).open() for target in (port, grpc_port)]
        settings = replace(
            self._settings,
            role=role,
            redis=f"{login}:{to_redis.port}",
            listen=f"127.0.0.1:{port}",
            advertise=f"127.0.0.1:{inbound[0].port}",
            port=http_port,
            grpc_port=grpc_port,
        )
        return Service(role, settings, self._spawn(role, settings), to_redis, inbound)

    def _spawn(self, role, settings):
        with (self.folder / "log").open("ab") as log:
            command = [sys.executable, "-m", "testkit.mesh.faulty_service", role, *self._arguments]
            process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=log, stderr=log)
        process.stdin.write(encode_settings(settings))
        process.stdin.flush()
        return process
