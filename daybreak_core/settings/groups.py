"""Declares each setting of `daybreak serve` as one field, in a dataclass for each layer of the server.

A field's annotation is a pydantic type, against which `daybreak_cli.launcher.configuration` validates what a
user gives. Constructing these classes in code validates nothing and reads no `DAYBREAK_*` variable.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from daybreak_core.settings.fields import ENGINES, GATEWAY, LAUNCHER, ONE_SERVICE, WITH_MODEL, WORKERS, flag
from daybreak_core.settings.value_types import (
    ApiKey,
    BackendName,
    Count,
    DeploymentName,
    File,
    Folder,
    Gibibytes,
    Host,
    HostNames,
    InstructionSet,
    JsonObject,
    LogFormat,
    MediaHosts,
    Origins,
    Port,
    PortOrZero,
    Positive,
    ProcessCount,
    Quantization,
    ReasoningParserName,
    RevisionName,
    Role,
    Route,
    Share,
    Size,
    SpeculativeConfig,
    Text,
    ToolCallParserName,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_REVISION = "default"


class BatchLimits(NamedTuple):
    """Holds --max-num-seqs and --max-num-batched-tokens, with no value left to its default."""

    max_num_seqs: int
    max_num_batched_tokens: int


CPU_BATCH_LIMITS = BatchLimits(64, 512)
# vLLM's defaults for an NPU, and for a GPU of under 70 GiB. They depend only on the kind of device, so that
# the hosts of one worker agree without asking their devices.
ACCELERATOR_BATCH_LIMITS = BatchLimits(256, 2048)

# A decode worker passes its chat template and parser names on to the gateways.
_CHAT_ROLES = (*GATEWAY, "decode")
_KV_TIER_ROLES = (*ENGINES, "kvstore")


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "daybreak"


# fmt: off
@dataclass(frozen=True)
class ModelSettings:
    """Selects the model, the precision of its weights, and how chats are rendered and parsed."""

    model: Text = flag(
        DEFAULT_MODEL, "A Hugging Face name, folder or [object store URL](models.md#object-stores).",
        WITH_MODEL, metavar="MODEL")
    revision: Text | None = flag(
        None, "A [hub model](models.md#the-hub)'s branch, tag or commit.",
        WITH_MODEL, metavar="REF", default_text="`main`")
    # "ascend" is vLLM's word for a ModelSlim checkpoint, which runs as stored.
    quantization: Literal[Quantization, "ascend"] | None = flag(
        None, "The [quantization scheme](quantization.md) for float weights. `ascend` means a ModelSlim "
        "checkpoint.", WORKERS, default_text="`w8a8` on CPU, else `none`")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag(
        "auto", "The type of unquantized weights.", WORKERS)
    max_model_len: Size | None = flag(
        None, "Maximum tokens in prompt plus reply.", WITH_MODEL, metavar="N", default_text="the model's")
    served_model_name: Text | None = flag(
        None, "The model's name in the API.", WITH_MODEL, metavar="NAME", default_text="`MODEL`")
    revision_name: RevisionName | None = flag(
        None, "Names this [revision](rollouts.md) of the served model.",
        WITH_MODEL, metavar="NAME", default_text=f"`{DEFAULT_REVISION}`")
    chat_template: File | None = flag(
        None, "A Jinja chat template.", _CHAT_ROLES, metavar="FILE", default_text="the model's")
    tool_call_parser: ToolCallParserName | None = flag(
        None, "The [tool-call format](tools.md#formats).",
        _CHAT_ROLES, metavar="NAME", default_text="detected")
    reasoning_parser: ReasoningParserName | None = flag(
        None, "The [reasoning format](tools.md#formats).",
        _CHAT_ROLES, metavar="NAME", default_text="detected")
    hf_overrides: JsonObject = flag(
        dict, "Merged into `config.json`. Keys without effect are refused.", WITH_MODEL, metavar="JSON")
    trust_remote_code: bool = flag(
        False, "Accepted, as in vLLM.", hidden=True, ignored_because="no code from a model is ever run")
    enable_auto_tool_choice: bool = flag(
        False, "Accepted, as in vLLM.", hidden=True, ignored_because="tool calls are always on")


@dataclass(frozen=True)
class EngineSettings:
    """Configures a worker's device, its scheduler and its KV cache pool."""

    device: Literal["auto", "cpu", "cuda", "npu"] = flag(
        "auto", "`auto` picks an [accelerator](backends.md) that passes its probe, else the CPU.", WORKERS)
    threads: Positive | None = flag(
        None, "Compute threads per worker.", WORKERS, metavar="N", default_text="the cgroup's cores")
    cache_dir: Folder = flag(
        default_cache_dir, "Where packed weights are kept.",
        WORKERS, metavar="DIR", default_text="`$XDG_CACHE_HOME/daybreak`, else `~/.cache/daybreak`")
    prepare_only: bool = flag(
        False, "Fetch, check and [pack](models.md#packing-ahead) a worker's weights, then exit.")
    max_num_seqs: Positive | None = flag(
        None, "Maximum sequences per batch.", ENGINES, metavar="N", default_text="`64` on CPU, else `256`")
    max_num_batched_tokens: Size | None = flag(
        None, "Maximum tokens per step. Longer prompts use chunked prefill.",
        ENGINES, metavar="N", default_text="`512` on CPU, else `2048`")
    kv_cache_memory_bytes: Size | None = flag(
        None, "Each worker's KV pool size, including any latent file.",
        ENGINES, metavar="BYTES", default_text="from memory beside the weights")
    gpu_memory_utilization: Share | None = flag(
        None, "The share of accelerator memory for weights and KV.",
        ENGINES, metavar="SHARE", default_text="`0.9`")
    kv_cache_dtype: Literal["auto", "int8"] = flag(
        "auto", "[`int8`](kv-cache.md#int8) holds almost twice the tokens.", WORKERS)
    latent_pool_dir: Folder | None = flag(
        None, "Map sparse attention's latents from a [file here](kv-cache.md#contexts-larger-than-memory). "
        "CPU only.", ENGINES, metavar="DIR")
    step_timeout: Positive | None = flag(
        None, "[End a worker](reliability.md#hung-steps) whose step stalls this long.",
        WORKERS, metavar="SECONDS", default_text="`60` on CPU, else `300`")
    enforce_eager: bool = flag(False, "Disable graph capture and replay.", ENGINES)
    async_scheduling: bool | None = flag(
        None, "[Start each step](parallelism.md#asynchronous-scheduling) before the previous one has ended. "
        "`--no-async-scheduling` turns it off.", ENGINES, default_text="on for accelerators")
    speculative_config: SpeculativeConfig | None = flag(
        None, """[Speculative decoding](#speculation): `'{"method": "ngram"}'`.""",
        (*LAUNCHER, "decode"), metavar="JSON")
    instruction_set: InstructionSet = flag(
        "auto", "The CPU kernels. `auto` picks the fastest.", WORKERS)
    backend: BackendName | None = flag(
        None, "Internal: the backend that runs the operators.",
        WORKERS, default_text="the device's fastest", hidden=True)

    @property
    def batch_limits(self) -> BatchLimits:
        """Return the limits on a step, with the device's defaults. An unresolved `auto` gets the CPU's."""
        defaults = ACCELERATOR_BATCH_LIMITS if self.device in ("cuda", "npu") else CPU_BATCH_LIMITS
        return BatchLimits(
            self.max_num_seqs or defaults.max_num_seqs,
            self.max_num_batched_tokens or defaults.max_num_batched_tokens,
        )


@dataclass(frozen=True)
class KvStoreSettings:
    """Configures KV transfer, and KV cache offloading to host memory, disk and shared KV store services."""

    kv_offloading_size: Gibibytes | None = flag(
        None, "[Host memory](kv-cache.md#tiers) behind each worker's KV pool.", ENGINES, metavar="GIB")
    kv_dir: Folder | None = flag(
        None, "Keep KV blocks here across restarts. Without `--role`, starts a store node.",
        _KV_TIER_ROLES, metavar="DIR")
    kv_disk_bytes: Size | None = flag(
        None, "The capacity of `--kv-dir`.",
        _KV_TIER_ROLES, metavar="BYTES", default_text="`64G`, or half the free space")
    kv_store_memory_bytes: Size | None = flag(
        None, "A store node's memory.",
        (*LAUNCHER, "kvstore"), metavar="BYTES", default_text="`1G`, or half the memory")
    kv_replicas: Positive = flag(2, "Store nodes per zone that keep each block.", ("kvstore",), metavar="N")
    kv_transport: Literal["grpc", "mooncake"] = flag(
        "grpc", "[Mooncake](kv-cache.md#mooncake) uses RDMA, unauthenticated, so needs `--insecure`.",
        (*WORKERS, "kvstore"))


@dataclass(frozen=True)
class ParallelSettings:
    """Divides one worker among several ranks, which may be on several hosts."""

    tensor_parallel_size: Positive = flag(
        1, "[Ranks](parallelism.md) sharing each layer.", ENGINES, metavar="N")
    pipeline_parallel_size: Positive = flag(1, "Stages, each with consecutive layers.", ENGINES, metavar="N")
    data_parallel_size: Positive = flag(1, "Replicas, each with its own batch.", ENGINES, metavar="N")
    decode_context_parallel_size: Positive = flag(
        1, "Tensor ranks sharing each sequence's KV.", ENGINES, metavar="N")
    enable_expert_parallel: bool = flag(False, "Give each rank whole experts.", ENGINES)
    nnodes: Positive = flag(1, "Hosts sharing one worker.", ENGINES, metavar="N")
    node_rank: Count = flag(0, "This host's index. Host 0 serves.", ENGINES, metavar="N", default_text="`0`")
    master_addr: Host = flag("127.0.0.1", "Host 0's address.", ENGINES, metavar="HOST")
    master_port: Port = flag(29501, "Host 0's rendezvous port.", ENGINES, metavar="PORT")


@dataclass(frozen=True)
class GatewaySettings:
    """Configures the REST and gRPC APIs: their addresses, who may call them, and request queueing."""

    host: Host = flag("127.0.0.1", "The address of both APIs.", GATEWAY, metavar="HOST")
    port: PortOrZero = flag(8000, "The REST port. 0 picks a free one.", GATEWAY, metavar="PORT")
    grpc_port: PortOrZero = flag(50051, "The gRPC port. 0 picks a free one.", GATEWAY, metavar="PORT")
    api_server_count: ProcessCount = flag(
        1, "[Processes](deployment.md#several-api-servers) that share both ports. Linux only.",
        GATEWAY, metavar="N")
    api_key: ApiKey | None = flag(
        None, "An admin bearer key, of tenant `default`.", GATEWAY,
        metavar="KEY", default_text="none on loopback, else [generated](deployment.md#api-keys)", secret=True)
    api_keys_file: File | None = flag(
        None, "[Tenants](deployment.md#tenants)' hashed keys, shares and quotas.",
        GATEWAY, metavar="FILE", guards_access=True)
    launcher_key: Text | None = flag(
        None, "Internal: the admin key with which the launcher asks for the mesh's status.",
        GATEWAY, metavar="KEY", secret=True, hidden=True)
    ssl_certfile: File | None = flag(
        None, "Both APIs' PEM certificate, for [TLS](deployment.md#tls).",
        GATEWAY, metavar="FILE", guards_access=True)
    ssl_keyfile: File | None = flag(
        None, "The key of `--ssl-certfile`.", GATEWAY, metavar="FILE", guards_access=True)
    allowed_origins: Origins = flag(
        (), "CORS origins, such as `https://chat.example.com` or `*`. Others get 403.",
        GATEWAY, metavar="LIST")
    allowed_hosts: HostNames = flag(
        (), "More host names for [keyless API and metrics ports](deployment.md#browsers): `NAME`, "
        "`*.DOMAIN` or `*`.", metavar="LIST")
    allowed_media_domains: MediaHosts = flag(
        (), "Hosts allowed in [image URLs](api.md#images).", GATEWAY, metavar="LIST")
    max_queued_requests: Count = flag(
        256, "Maximum [queued requests](reliability.md#overload) per tenant and gateway.",
        GATEWAY, metavar="N")
    resume_timeout: Positive = flag(
        300, "How long an unread [resumable stream](reliability.md#resumable-streams) is kept.",
        GATEWAY, metavar="SECONDS")


@dataclass(frozen=True)
class MeshSettings:
    """Selects which services run, and how they find, call and authenticate each other."""

    prefill: Count | None = flag(
        None, "Prefill workers. With 0, decode does both jobs.",
        LAUNCHER, metavar="N", default_text="`1`; `0` if `--device auto` picks an accelerator")
    decode: Positive = flag(1, "Decode workers.", LAUNCHER, metavar="N")
    join: Text | None = flag(
        None, "Add only workers, to [this host's mesh](rollouts.md) at `URL`.",
        LAUNCHER, metavar="URL")
    redis: Text | None = flag(
        None, "The mesh's Redis.", metavar="URL", default_text="a private server", secret=True)
    role: Role | None = flag(None, "Run one service. Needs `--redis`.", default_text="the whole mesh")
    listen: Text = flag("127.0.0.1:0", "Where peers call this service.", ONE_SERVICE, metavar="HOST:PORT")
    advertise: Text | None = flag(
        None, "The address announced to peers. Port 0 means the bound port.",
        ONE_SERVICE, metavar="HOST:PORT", default_text="from `--listen`")
    zone: Text = flag(
        "", "This host's [zone](routing.md#edge-to-cloud). Calls between zones need mutual TLS.",
        metavar="NAME")
    route: Route | None = flag(
        None, "[Which worker](routing.md) computes prompts.",
        GATEWAY, default_text="`auto`; on one host, `split` from 32 tokens")
    round_robin: bool = flag(
        False, "Send requests to workers in turn, whatever their load and cached prefixes.", GATEWAY)
    mesh_token: Text | None = flag(
        None, "The services' shared secret.",
        metavar="TOKEN", default_text="[generated](deployment.md#the-mesh-token) per host", secret=True)
    mesh_ca: File | None = flag(
        None, "The PEM authority for [mutual TLS](deployment.md#tls) between services.",
        metavar="FILE", guards_access=True)
    mesh_certfile: File | None = flag(
        None, "This service's certificate, for DNS name `daybreak`.", metavar="FILE", guards_access=True)
    mesh_keyfile: File | None = flag(
        None, "The key of `--mesh-certfile`.", metavar="FILE", guards_access=True)
    drain_timeout: Count = flag(
        25, "The time limit for [draining](reliability.md#draining).", metavar="SECONDS")
    insecure: bool = flag(
        False, "[Trust the network](deployment.md#--insecure): generate no secrets, require no TLS, "
        "and allow a public `--master-addr`.")
    deployment: DeploymentName = flag(
        "default", "Internal: meshes with different names can share one Redis.", metavar="NAME", hidden=True)
    mesh_name: Text | None = flag(
        None, "Internal: identifies the saved promotions of a mesh with a private Redis across restarts.",
        metavar="NAME", hidden=True)
    promotions_config_map: Path | None = flag(
        None, "Internal: where the Helm chart mounts the ConfigMap of promotions.",
        ("gateway",), metavar="DIR", hidden=True)

    @property
    def prefill_workers(self) -> int:
        """Return how many prefill workers `daybreak serve` starts when it runs every service on one host."""
        return 1 if self.prefill is None else self.prefill


@dataclass(frozen=True)
class ObservabilitySettings:
    """Configures metrics and logs. The standard `OTEL_*` variables configure traces."""

    metrics_port: Port | None = flag(
        None, "Serve [`/metrics`, `/health` and `/ready`](monitoring.md#the-metrics-port) unauthenticated, "
        "on `--listen`'s host, else `--host`.", metavar="PORT")
    log_format: LogFormat = flag("text", "The [log](monitoring.md#logs) format.")
# fmt: on


# The groups, by their headings in `--help` and in docs/configuration.md.
GROUPS: dict[str, type] = {
    "Model": ModelSettings,
    "Engine": EngineSettings,
    "KV store": KvStoreSettings,
    "Parallelism": ParallelSettings,
    "Gateway": GatewaySettings,
    "Mesh": MeshSettings,
    "Observability": ObservabilitySettings,
}


# A dataclass takes the fields of its last base first, which makes `model` the first positional argument.
@dataclass(frozen=True)
class Settings(
    ObservabilitySettings,
    MeshSettings,
    GatewaySettings,
    ParallelSettings,
    KvStoreSettings,
    EngineSettings,
    ModelSettings,
):
    """Holds the value of every flag of `daybreak serve`, as flat attributes.

    None usually leaves the choice to the model, the device or the host.
    """
