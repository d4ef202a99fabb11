"""Checks the settings of `daybreak serve`, fetches the model, and starts all services or only one.

The checks come before the weights are fetched, so that a mistake is reported before a long download.
"""

import asyncio
import sys
from dataclasses import replace

from daybreak_cli.http import fetch_status, post_json
from daybreak_cli.launcher.service import open_metrics_port, run_service
from daybreak_cli.launcher.supervisor import launch
from daybreak_cli.output import print_error
from daybreak_core.architectures.memory_estimate import check_resources
from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.host.generated_secrets import generated_api_key, needs_generated_key, with_mesh_token
from daybreak_core.host.resources import memory_limit
from daybreak_core.hub.source import fetch_weights
from daybreak_core.key_file import parse_key_file
from daybreak_core.mesh.addresses import check_port, listen_address, spare_port
from daybreak_core.mesh.grpcio_patch import check_grpcio_version
from daybreak_core.mesh.join_file import read_join_file
from daybreak_core.mesh.redis_client import connect
from daybreak_core.mesh.tls import check_certificates
from daybreak_core.mesh.zones import check_zone_links
from daybreak_core.settings import Settings
from daybreak_core.telemetry.logs import configure_logging
from daybreak_core.telemetry.otel_variables import check_variables
from daybreak_core.text import read_text
from daybreak_engine.auto_device import resolve_device
from daybreak_engine.distributed.parallel_config import check_hosts
from daybreak_engine.executor.processes import serve_ranks
from daybreak_engine.kv_cache.latent_file import check_latent_dir
from kvstore.mooncake import load_engine


def start(settings: Settings) -> None:
    """Run `daybreak serve` with these settings until it is stopped. Raises SetupError if it cannot start.

    With --prepare-only, it only prepares the weights and returns. With --role, the service runs in this
    process, which then exits instead of returning.
    """
    configure_logging(settings.role or "daybreak", settings.log_format)
    if settings.prepare_only:
        _prepare(settings)
        return
    check_variables()
    check_grpcio_version()
    _check_api_server_count(settings)
    _check_metrics_port(settings)
    port = open_metrics_port(settings.role, settings)
    settings = resolve_device(settings)  # Probing an accelerator takes seconds, so /health opens first.
    if settings.role not in ("gateway", "vision", "kvstore"):
        check_hosts(settings)
        if settings.node_rank:
            check_resources(settings, model := open_model(settings))
            check_latent_dir(settings, model)
            fetch_weights(settings.model, model.commit)
            if port:
                port.holds_ranks = True
            serve_ranks(
                replace(settings, model=str(model.folder), revision=None, role=settings.role or "decode")
            )
    if not (settings.redis or settings.join):
        # A private Redis has a new address at each start, so the given REST port identifies the mesh instead.
        settings = replace(settings, mesh_name=f"port {settings.port}")
    settings = _joining(settings, settings.join) if settings.join else _with_checked_ports(settings)
    _check_access(settings)
    _check_store(settings)
    if settings.redis:
        settings = with_mesh_token(settings)
        asyncio.run(_check_redis(settings))
    if settings.role == "kvstore":
        run_service(settings.role, settings, print_error, port)
    model = open_model(settings)
    if settings.join and not settings.revision_name:
        _check_new_model(settings.join, settings.api_key, model.name)
    if settings.role == "vision" and model.architecture.image_token_id is None:
        raise SetupError(f"{model.name} takes no images, so it needs no vision service. Leave this one out.")
    if settings.role in (None, "prefill", "decode"):
        check_latent_dir(settings, model)
    if settings.role != "gateway":
        check_resources(settings, model)
        fetch_weights(settings.model, model.commit)
    # Services get the local folder, so none asks the hub, and a restarted one cannot find a newer commit.
    settings = replace(settings, model=str(model.folder), revision=None, served_model_name=model.name)
    if settings.role is None:
        launch(settings, model)
    else:
        run_service(settings.role, settings, print_error, port)


def _prepare(settings: Settings) -> None:
    """Download the weights, check them, and cache them in the kernels' layout, for --prepare-only."""
    if settings.role in ("gateway", "kvstore"):
        raise SetupError(f"--prepare-only packs weights, and --role {settings.role} has none. Leave one out.")
    settings = resolve_device(settings)
    check_resources(settings, model := open_model(settings))
    from daybreak_engine.weights.prepack import prepare_weights  # Imports torch.

    prepare_weights(settings, model)


def _joining(settings: Settings, url: str) -> Settings:
    """Return the settings with which new workers join the deployment whose gateway is at `url`.

    The gateway, which must be on this host, names a file that holds the Redis URL, the token with which
    services authenticate to each other, and the deployment's name.
    """
    return read_join_file(post_json(url, settings.api_key, "/admin/join-file", {}, 10)["path"], settings)


def _check_new_model(url: str, api_key: str | None, name: str) -> None:
    """Raise a SetupError if the gateway at `url` already serves a model called `name`.

    This check is for --join without --revision-name. Workers with different weights could otherwise take that
    model's traffic with no canary phase.
    """
    services = fetch_status(url, api_key)["services"]
    if revisions := sorted({each["revision"] for each in services if each.get("model") == name}):
        raise SetupError(
            f"{url} already serves {name}, as revision {' and '.join(revisions)}. Give --revision-name a new "
            "name for other weights or another scheme, or one that is in use to add workers to it."
        )


def _check_access(settings: Settings) -> None:
    """Validate the TLS certificates, zone links and API key file, and generate an API key if one is needed.

    The services read these only after the weights are downloaded, which is late to report a mistake.
    """
    check_certificates(settings)
    check_zone_links(settings)
    if settings.role in (None, "gateway") and not settings.join:
        if settings.api_keys_file:
            parse_key_file(read_text(settings.api_keys_file, "--api-keys-file"), settings.api_keys_file)
        if needs_generated_key(settings):
            generated_api_key()


def _check_store(settings: Settings) -> None:
    """Validate the KV cache offloading and transfer options, and raise a SetupError if they cannot work.

    The disk options must be consistent, the memory budgets must fit in this host's RAM, and the Mooncake
    library must load if it is the KV transport.
    """
    if settings.role == "gateway":
        return
    if settings.kv_disk_bytes and not settings.kv_dir and settings.role != "vision":
        raise SetupError("--kv-disk-bytes is the budget of --kv-dir. Add that, or leave it out.")
    if settings.kv_store_memory_bytes and not (settings.kv_dir or settings.role):
        raise SetupError("--kv-store-memory-bytes is for a store node. Add --kv-dir, which starts one.")
    if settings.kv_disk_bytes and settings.kv_disk_bytes < 2**20:  # It would empty the folder.
        raise SetupError(f"--kv-disk-bytes is only {settings.kv_disk_bytes} bytes. Give a unit, such as 64G.")
    workers = {None: settings.prefill_workers + settings.decode, "prefill": 1, "decode": 1}.get(
        settings.role, 0
    )
    memory = (settings.kv_offloading_size or 0) * 2**30 * workers * settings.data_parallel_size
    if settings.role in (None, "kvstore"):
        memory += settings.kv_store_memory_bytes or 0
    if memory > memory_limit():
        raise SetupError(
            f"The tiers would take {memory / 2**30:,.1f} GiB, of this host's {memory_limit() / 2**30:,.1f}. "
            "Lower --kv-offloading-size, which is in GiB for each worker, or --kv-store-memory-bytes."
        )
    if settings.kv_transport == "mooncake":
        load_engine(settings)


def _check_api_server_count(settings: Settings) -> None:
    has_gateway = settings.role in (None, "gateway") and not settings.join
    if has_gateway and settings.api_server_count > 1 and sys.platform != "linux":
        raise SetupError("--api-server-count needs Linux, which spreads a port's connections. Leave it out.")


def _check_metrics_port(settings: Settings) -> None:
    if settings.role in (None, "gateway") and settings.metrics_port in (settings.port, settings.grpc_port):
        raise SetupError(f"--metrics-port {settings.metrics_port} is that of an API. Give it its own.")
    if settings.metrics_port and not settings.role:
        check_port(settings.host, settings.metrics_port, "--metrics-port")


def _with_checked_ports(settings: Settings) -> Settings:
    """Check that the ports can be bound, and return `settings` with a free port for each API port of 0.

    The free port is chosen here so that a restarted gateway comes back at the same address.
    """
    if settings.role:
        check_port(*listen_address(settings), "--listen")
    if settings.role not in (None, "gateway"):
        return settings
    if settings.port == settings.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {settings.port}. Give each its own.")

    def free(port: int, flag: str) -> int:
        return check_port(settings.host, port, flag) if port else spare_port(settings.host, flag)

    while True:
        port, grpc_port = free(settings.port, "--port"), free(settings.grpc_port, "--grpc-port")
        if port != grpc_port:
            return replace(settings, port=port, grpc_port=grpc_port)


async def _check_redis(settings: Settings) -> None:
    assert settings.redis is not None
    await (await connect(settings.redis, settings.deployment)).aclose()
