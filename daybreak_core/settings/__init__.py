"""The settings of `daybreak serve`, as every service receives them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_REVISION = "default"

Role = Literal["gateway", "vision", "prefill", "decode", "kvstore"]
Quantization = Literal["w8a8", "w4a16", "w4a8", "none"]
Route = Literal["auto", "split", "local"]
LogFormat = Literal["text", "json"]
BackendName = Literal["reference", "cpu", "ascend", "triton"]
InstructionSet = Literal["auto", "vnni", "avx2", "neon", "portable"]


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "daybreak"


@dataclass(frozen=True)
class Speculation:
    """Guess tokens from where the context's last few occurred before. The names are vLLM's."""

    num_speculative_tokens: int
    prompt_lookup_min: int
    prompt_lookup_max: int


@dataclass(frozen=True)
class Settings:
    """One field per flag. None leaves the choice to the model, the device or the host."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    served_model_name: str | None = None
    revision_name: str | None = None
    chat_template: Path | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    max_model_len: int | None = None

    # "ascend" is vLLM's word for a ModelSlim checkpoint, which runs as stored.
    quantization: Quantization | Literal["ascend"] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    threads: int | None = None
    cache_dir: Path = field(default_factory=default_cache_dir)
    prepare_only: bool = False
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    latent_pool_dir: Path | None = None
    step_timeout: int | None = None
    enforce_eager: bool = False
    speculative_config: Speculation | None = None
    instruction_set: InstructionSet = "auto"
    gpu_memory_utilization: float | None = None
    backend: BackendName | None = None  # Internal: None is the device's fastest.

    kv_offloading_size: float | None = None  # In GiB, as in vLLM.
    kv_dir: Path | None = None
    kv_disk_bytes: int | None = None
    kv_store_memory_bytes: int | None = None
    kv_replicas: int = 2
    kv_transport: Literal["grpc", "mooncake"] = "grpc"

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    enable_expert_parallel: bool = False
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501

    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 50051
    api_key: str | None = field(default=None, repr=False)
    api_keys_file: Path | None = None
    launcher_key: str | None = field(default=None, repr=False)  # Internal: an admin key for its own use.
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    allowed_media_domains: tuple[str, ...] = ()
    max_queued_requests: int = 256
    resume_timeout: int = 300
    route: Route | None = None
    round_robin: bool = False  # Internal: workers take turns, as a benchmark's baseline.

    role: Role | None = None
    join: str | None = None
    prefill: int | None = None
    decode: int = 1
    redis: str | None = field(default=None, repr=False)
    deployment: str = "default"  # Internal: meshes with different names can share one Redis.
    mesh_name: str | None = None  # Internal: identifies a mesh with a private Redis across restarts.
    promotions_config_map: Path | None = None  # Internal: see gateway.config_map.
    listen: str = "127.0.0.1:0"
    advertise: str | None = None
    zone: str = ""
    mesh_token: str | None = field(default=None, repr=False)
    mesh_ca: Path | None = None
    mesh_certfile: Path | None = None
    mesh_keyfile: Path | None = None
    insecure: bool = False
    drain_timeout: int = 25

    metrics_port: int | None = None
    log_format: LogFormat = "text"

    @property
    def prefill_workers(self) -> int:
        """Return how many prefill workers a mesh on one host starts."""
        return 1 if self.prefill is None else self.prefill
