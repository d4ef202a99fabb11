"""Every flag of `daybreak serve`. The help, the environment and the config file all follow this table."""

import contextlib
import ipaddress
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from daybreak_core.chat.parsers.formats import CALL_FORMATS, THINKING_FORMATS
from daybreak_core.settings import (
    DEFAULT_MODEL,
    BackendName,
    InstructionSet,
    LogFormat,
    Quantization,
    Role,
    Route,
    Speculation,
)

# Where a flag has an effect: in a role, or in the launcher of the whole mesh.
EVERYWHERE = ("mesh", *get_args(Role))
ONE_SERVICE = get_args(Role)
GATEWAY = ("mesh", "gateway")
# A decode worker passes these on to the gateways.
TEXT_RULES = (*GATEWAY, "decode")
WORKERS = ("mesh", "vision", "prefill", "decode")
ENGINES = ("mesh", "prefill", "decode")
WITH_MODEL = ("gateway", *WORKERS)
TIERED = (*ENGINES, "kvstore")
ACCESS_FILES = ("api_keys_file", "ssl_certfile", "ssl_keyfile", "mesh_ca", "mesh_certfile", "mesh_keyfile")
MOST_GUESSES = 32


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _json_object(value: object) -> dict[str, Any]:
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError("""it must be a JSON object, such as '{"key": 1}'""")
    return parsed


def _speculation(value: object) -> Speculation:
    """As in vLLM, one bound on the match's length stands for both."""
    given = {key: entry for key, entry in _json_object(value).items() if entry is not None}
    if {given.pop(key) for key in ("method", "model") if isinstance(given.get(key), str)} != {"ngram"}:
        raise ValueError("""it needs "method": "ngram", the only one that is implemented""")
    for key, number in given.items():
        if key not in Speculation.__annotations__:
            raise ValueError(
                f"`{key}` is not implemented; the keys are {', '.join(Speculation.__annotations__)}"
            )
        if type(number) is not int or not 1 <= number <= MOST_GUESSES:
            raise ValueError(f"`{key}` must be a whole number from 1 to {MOST_GUESSES}")
    shortest = given.get("prompt_lookup_min", given.get("prompt_lookup_max", 3))
    longest = given.get("prompt_lookup_max", given.get("prompt_lookup_min", 5))
    if shortest > longest:
        raise ValueError("`prompt_lookup_min` must not exceed `prompt_lookup_max`")
    return Speculation(given.get("num_speculative_tokens", 8), shortest, longest)


def _byte_count(value: object) -> object:
    """As in vLLM, 1k is 1,000 and 1K is 1,024."""
    units = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
    if isinstance(value, str) and value[-1:] in units and value[:-1].replace(".", "", 1).isdecimal():
        return int(float(value[:-1]) * units[value[-1]])
    return value


def _file(path: Path) -> Path:
    if not os.path.isfile(path):
        raise ValueError("there is no such file")
    return path


def _folder(path: Path) -> Path:
    if not next(part for part in (path, *path.parents) if os.path.exists(part)).is_dir():
        raise ValueError("a file is in the way of that folder")
    return path


def _key(text: str) -> str:
    if not (text.isascii() and text.isprintable()) or " " in text:
        raise ValueError("it travels in a header, so it must be ASCII with no spaces")
    return text


def _host(text: str) -> str:
    return text.removeprefix("[").removesuffix("]")


def _names(value: object) -> object:
    """A JSON list as in vLLM, or names between commas or spaces."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError):
        if isinstance(parsed := json.loads(value), list):
            return parsed
    return value.replace(",", " ").split()


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin := text.lower().removesuffix("/")):
        raise ValueError("each must be * or an origin, such as https://chat.example.com:8443")
    return origin


def _host_name(text: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*\.?", text.lower()):
        raise ValueError("each must be a host name with no scheme or port, *.DOMAIN or *")
    return text


def _media_host(text: str) -> str:
    with contextlib.suppress(ValueError):
        ipaddress.ip_network(address := _host(text), strict=False)
        return address
    with contextlib.suppress(ValueError):
        return _host_name(text)
    raise ValueError("each must be a host with no scheme or port, *.DOMAIN, *, an address or a network")


Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_no_boolean)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_no_boolean)]
Size = Annotated[Positive, BeforeValidator(_byte_count)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_no_boolean)]
Gibibytes = Annotated[float, Field(gt=0, le=2**20), BeforeValidator(_no_boolean)]
File = Annotated[Path, AfterValidator(_file)]
Origins = Annotated[tuple[Annotated[str, AfterValidator(_origin)], ...], BeforeValidator(_names)]
HostNames = Annotated[tuple[Annotated[str, AfterValidator(_host_name)], ...], BeforeValidator(_names)]
MediaHosts = Annotated[tuple[Annotated[str, AfterValidator(_media_host)], ...], BeforeValidator(_names)]
Port = Annotated[int, Field(ge=0, le=65535), BeforeValidator(_no_boolean)]


@dataclass(frozen=True)
class Flag:
    name: str
    # What pydantic checks the value against.
    kind: Any
    # Empty for a switch, or for a choice, which shows its values.
    metavar: str
    help: str
    used_by: tuple[str, ...] = EVERYWHERE
    secret: bool = False
    hidden: bool = False

    @property
    def guards_access(self) -> bool:
        """Whether the flag is a secret, a key file or a certificate. Leaving one out removes a protection."""
        return self.secret or self.name in ACCESS_FILES

    @property
    def spelling(self) -> str:
        return "MODEL" if self.name == "model" else "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "DAYBREAK_" + self.name.upper()


# fmt: off
GROUPS = {
    "Model": (
        Flag("model", Text, "MODEL", f"A Hugging Face name, a folder or a URL. Default: {DEFAULT_MODEL}.",
             WITH_MODEL),
        Flag("revision", Text, "REF", "A hub model's branch, tag or commit. Default: main.", WITH_MODEL),
        Flag("quantization", Literal[Quantization, "ascend"], "",
             "For float weights. Default: w8a8 on the CPU, none elsewhere. ascend is as stored.", WORKERS),
        Flag("dtype", Literal["auto", "float32", "bfloat16", "float16"], "",
             "The type of unquantized weights. With float32, of the KV cache too.", WORKERS),
        Flag("max_model_len", Size, "N", "The most tokens in a prompt and its reply. Default: the model's.",
             WITH_MODEL),
        Flag("served_model_name", Text, "NAME", "The model's name in the API. Default: MODEL.", WITH_MODEL),
        Flag("revision_name", Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")], "NAME",
             "Tells these weights from others under the same model name. See `daybreak rollout`.",
             WITH_MODEL),
        Flag("chat_template", File, "FILE", "A Jinja template to use in place of the model's.", TEXT_RULES),
        Flag("tool_call_parser", Literal[*CALL_FORMATS], "NAME",
             "How the model writes tool calls. Default: told from its template.", TEXT_RULES),
        Flag("reasoning_parser", Literal[*THINKING_FORMATS], "NAME",
             "How the model marks its thinking. Default: told from its template.", TEXT_RULES),
        Flag("hf_overrides", Annotated[Any, BeforeValidator(_json_object)], "JSON",
             "Values that replace those of config.json.", WITH_MODEL),
        Flag("trust_remote_code", bool, "", "Accepted, as in vLLM, with no effect.", hidden=True),
        Flag("enable_auto_tool_choice", bool, "", "Accepted, as in vLLM, with no effect.", hidden=True),
    ),
    "Engine": (
        Flag("device", Literal["auto", "cpu", "cuda", "npu"], "",
             "Where the model runs. Default: a GPU or NPU that passes its probe, or else the CPU.", WORKERS),
        Flag("threads", Positive, "N",
             "Compute threads in each worker. Default: one per core that its cgroup allows.", WORKERS),
        Flag("cache_dir", Annotated[Path, AfterValidator(_folder)], "DIR",
             "Where packed weights are kept. Default: ~/.cache/daybreak.", WORKERS),
        Flag("prepare_only", bool, "", "Fetch, check and pack the weights, and then exit."),
        Flag("max_num_seqs", Positive, "N", "The most sequences in a batch.", ENGINES),
        Flag("max_num_batched_tokens", Size, "N", "The most tokens in a step.", ENGINES),
        Flag("kv_cache_memory_bytes", Size, "BYTES",
             "The size of each worker's KV pool, such as 2G. Default: from the memory beside the weights.",
             ENGINES),
        Flag("gpu_memory_utilization", Share, "SHARE",
             "The share of a GPU's or NPU's memory that weights and KV may fill. Default: 0.9.", ENGINES),
        Flag("kv_cache_dtype", Literal["auto", "int8"], "",
             "int8 holds almost twice the tokens. Default: auto, which follows --dtype.", WORKERS),
        Flag("latent_pool_dir", Annotated[Path, AfterValidator(_folder)], "DIR",
             "Map a sparse-attention model's latents from a file here, for contexts larger than memory.",
             ENGINES),
        Flag("step_timeout", Positive, "SECONDS",
             "End a worker whose step makes no progress for this long. Default: 60 on the CPU, else 300.",
             WORKERS),
        Flag("enforce_eager", bool, "", "Run each step from Python, replaying no recorded one.", ENGINES),
        Flag("speculative_config", Annotated[Any, BeforeValidator(_speculation)], "JSON",
             """Guess tokens from the context, with the same replies: '{"method": "ngram"}'.""",
             ("mesh", "decode")),
        Flag("instruction_set", InstructionSet, "", "The CPU kernels to run. Default: the fastest.", WORKERS),
        Flag("backend", BackendName, "", "Internal: the operators.", WORKERS, hidden=True),
    ),
    "KV store": (
        Flag("kv_offloading_size", Gibibytes, "GIB",
             "Host memory behind each worker's KV pool. Default: none.", ENGINES),
        Flag("kv_dir", Annotated[Path, AfterValidator(_folder)], "DIR",
             "Keep KV blocks on disk here, across restarts. A whole mesh starts a store node.", TIERED),
        Flag("kv_disk_bytes", Size, "BYTES",
             "The most that --kv-dir holds. Default: 64G, or half of the free space.", TIERED),
        Flag("kv_store_memory_bytes", Size, "BYTES", "A store node's memory. Default: 1G, or half of all.",
             ("mesh", "kvstore")),
        Flag("kv_replicas", Positive, "N", "With --role kvstore: nodes that keep each block.", ("kvstore",)),
        Flag("kv_transport", Literal["grpc", "mooncake"], "",
             "How blocks travel. Mooncake uses RDMA, and needs --insecure.", (*WORKERS, "kvstore")),
    ),
    "Ranks": (
        Flag("tensor_parallel_size", Positive, "N", "Ranks that share each layer.", ENGINES),
        Flag("pipeline_parallel_size", Positive, "N", "Stages, each with a run of layers.", ENGINES),
        Flag("data_parallel_size", Positive, "N", "Replicas, each with its own requests.", ENGINES),
        Flag("enable_expert_parallel", bool, "", "Spread whole experts over tensor ranks and replicas.",
             ENGINES),
        Flag("decode_context_parallel_size", Positive, "N",
             "Tensor ranks that share a context's pages.", ENGINES),
        Flag("nnodes", Positive, "N", "Hosts that share one worker's ranks.", ENGINES),
        Flag("node_rank", Count, "N", "This host's number among them. Default: 0, which serves.", ENGINES),
        Flag("master_addr", Annotated[Text, AfterValidator(_host)], "HOST",
             "With --nnodes: the address of host 0.", ENGINES),
        Flag("master_port", Annotated[Port, Field(ge=1)], "PORT",
             "With --nnodes: where host 0 waits for the others.", ENGINES),
    ),
    "API": (
        Flag("host", Annotated[Text, AfterValidator(_host)], "HOST", "The address of both APIs.", GATEWAY),
        Flag("port", Port, "PORT", "The REST port. 0 picks a free one.", GATEWAY),
        Flag("grpc_port", Port, "PORT", "The gRPC port. 0 picks a free one.", GATEWAY),
        Flag("api_key", Annotated[Text, AfterValidator(_key)], "KEY",
             "Require this admin key of clients. Default: none on loopback, else a generated one.",
             GATEWAY, secret=True),
        Flag("api_keys_file", File, "FILE", "Tenants' keys and quotas. See `daybreak key`.", GATEWAY),
        Flag("launcher_key", Text, "KEY", "Internal: an admin key.", GATEWAY, secret=True, hidden=True),
        Flag("ssl_certfile", File, "FILE", "Serve both APIs over TLS, with this PEM certificate.", GATEWAY),
        Flag("ssl_keyfile", File, "FILE", "The key of --ssl-certfile.", GATEWAY),
        Flag("allowed_origins", Origins, "LIST", "Origins whose web pages may call REST (CORS).", GATEWAY),
        Flag("allowed_hosts", HostNames, "LIST",
             "Host names by which a port with no key may be called, besides localhost and IP addresses."),
        Flag("allowed_media_domains", MediaHosts, "LIST", "Hosts that images may be fetched from.", GATEWAY),
        Flag("max_queued_requests", Count, "N", "How many of a tenant's requests may wait.", GATEWAY),
        Flag("resume_timeout", Positive, "SECONDS", "How long a broken stream can be resumed.", GATEWAY),
    ),
    "Mesh": (
        Flag("prefill", Count, "N",
             "Prefill workers. With 0, decode does both jobs. Default: 1, or 0 if --device auto picks "
             "an accelerator.", ("mesh",)),
        Flag("decode", Positive, "N", "Decode workers.", ("mesh",)),
        Flag("redis", Text, "URL", "The Redis of the mesh. Default: a private one.", secret=True),
        Flag("join", Text, "URL", "Add only workers, to the whole mesh that serves at URL on this host.",
             ("mesh",)),
        Flag("role", Role, "", "Run one service, not the whole mesh. Needs --redis."),
        Flag("listen", Text, "HOST:PORT", "With --role: where peers call this service.", ONE_SERVICE),
        Flag("advertise", Text, "HOST:PORT",
             "With --role: the address that peers are told. Default: that of --listen.", ONE_SERVICE),
        Flag("zone", Text, "NAME",
             "Where this host is. Calls between zones need TLS, and never enter `edge` or `edge-NAME`."),
        Flag("route", Route, "", "Who computes prompts. Default: split on one host, else auto.", GATEWAY),
        Flag("round_robin", bool, "", "Internal: workers take turns.", GATEWAY, hidden=True),
        Flag("mesh_token", Text, "TOKEN",
             "The secret that all services share. Default: one generated for this host.", secret=True),
        Flag("mesh_ca", File, "FILE", "Use mutual TLS between services, trusting this PEM authority."),
        Flag("mesh_certfile", File, "FILE", "This service's certificate, for the DNS name daybreak."),
        Flag("mesh_keyfile", File, "FILE", "The key of --mesh-certfile."),
        Flag("drain_timeout", Count, "SECONDS", "How long a service that drains may take to finish."),
        Flag("insecure", bool, "",
             "Trust the network: generate no API key or mesh token, and allow Mooncake, a public "
             "--master-addr, and zones or public addresses without TLS."),
        Flag("mesh_name", Text, "NAME", "Internal: identifies this mesh's saved promotions.", hidden=True),
        Flag("promotions_config_map", Path, "DIR",
             "Internal: where the Helm chart mounts the ConfigMap of promotions.", ("gateway",), hidden=True),
        Flag("deployment", Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,64}$")], "NAME",
             "Internal: meshes with different names can share one Redis.", hidden=True),
    ),
    "Monitoring": (
        Flag("metrics_port", Annotated[Port, Field(ge=1)], "PORT",
             "Serve /metrics, /health and /ready here, with no key, on the host of --listen or --host."),
        Flag("log_format", LogFormat, "", "json writes each record as one object on a line."),
    ),
}
# fmt: on
FLAGS = {flag.name: flag for group in GROUPS.values() for flag in group}

NOTICES = {
    "trust_remote_code": "--trust-remote-code has no effect: no code from a model is ever run.",
    "enable_auto_tool_choice": "--enable-auto-tool-choice has no effect: tool calls are always on.",
}
