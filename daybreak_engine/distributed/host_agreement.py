"""What all the hosts of one worker must agree on."""

from daybreak_core.settings import Settings
from daybreak_engine.distributed.rank_socket import VERSION, Message

# Those that shape a step or a collective. The weights and their rounding are compared by fingerprint.
_SHARED = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "enable_expert_parallel",
    "nnodes",
    "device",
    "backend",
    "kv_cache_dtype",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enforce_eager",
)


def terms_of(settings: Settings) -> Message:
    flags = {"--" + name.replace("_", "-"): getattr(settings, name) for name in _SHARED}
    return {"the protocol version": VERSION} | flags


def disagreement(own: Message, other: Message) -> str | None:
    for name, value in own.items():
        if other.get(name) != value:
            return f"{name} is {other.get(name)} there, and {value} on the first host"
    return None
