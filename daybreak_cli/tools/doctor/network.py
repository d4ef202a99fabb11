"""Checks that Redis and the ports are usable, in the way that `daybreak serve` would use them."""

import asyncio
import contextlib

from daybreak_cli.launcher.private_redis import PrivateRedis
from daybreak_cli.tools.doctor.report import DoctorReport
from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import check_port, join_address, listen_address
from daybreak_core.mesh.redis_client import connect, server_version, without_password
from daybreak_core.settings import Settings


def check_redis(report: DoctorReport, url: str | None) -> None:
    """Report the version of the Redis at `url`. Without a URL, start a private Redis and check that."""
    try:
        with contextlib.ExitStack() as stack:
            version = asyncio.run(_redis_version(url or stack.enter_context(PrivateRedis()).url))
    except SetupError as error:
        report.check("Redis", str(error), "FAIL")
        return
    location = f"at {without_password(url)}" if url else "started privately"
    if version is None:
        report.check("Redis", f"answers {location}, but does not tell its version", "note")
    else:
        report.check("Redis", f"{version}, {location}")


async def _redis_version(url: str) -> str | None:
    async with await connect(url) as client:
        return await server_version(client)


def check_ports(report: DoctorReport, settings: Settings) -> None:
    """Report whether the gateway's REST and gRPC ports, and with --role the --listen port, are free.

    The first two are skipped for a role other than the gateway. --metrics-port is not checked.
    """
    ports = {"--port": settings.port, "--grpc-port": settings.grpc_port}
    if settings.role not in (None, "gateway"):
        ports = {}
    elif settings.port == settings.grpc_port != 0:
        report.check("--grpc-port", f"it is {settings.port}, as --port is. Give each its own.", "FAIL")
        del ports["--grpc-port"]
    for flag in (*ports, *(["--listen"] if settings.role else [])):
        try:
            host, port = (settings.host, ports[flag]) if flag in ports else listen_address(settings)
            report.check(flag, f"{join_address(host, check_port(host, port, flag))} is free")
        except SetupError as error:
            report.check(flag, str(error), "FAIL")
